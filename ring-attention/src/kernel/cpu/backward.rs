//! The backward pass: its state, its schedule, and its results.
//!
//! A query's gradient sums over keys, and a key's over queries. So each unit is cut into a square of
//! cells, which run in rounds in which no two share a query or a key. The square depends on the sizes
//! alone, so every sum has a fixed order whatever the threads.

use std::{cmp::Reverse, ops::Range};

use burn::tensor::Bytes;

use super::{
    Call, Cpu,
    bias::BiasSums,
    blocking::{Blocking, MAX_BAND},
    call::Visit,
    cell::{self, Cell, Shared},
    ends::{Closing, Given, Opening},
    floats,
    outlet::Target,
};
use crate::{
    Dimensions, Result,
    interval::Interval,
    kernel::{Block, Kernel, Monitor, Needs, Precision, RowGradients, RowType, Sums, Upstream},
};

/// The most cells along a side, and the fewest queries and keys in one. Each cell transposes its
/// queries anew, so it needs enough keys to make that worth it.
const SIDE: usize = 64;
const CELL_QUERIES: usize = 256;
const CELL_KEYS: usize = 768;

/// Which gradients to make.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Wanted {
    pub(crate) q: bool,
    pub(crate) k: bool,
    pub(crate) v: bool,
    pub(crate) sinks: bool,
    pub(crate) bias: bool,
}

pub(crate) struct Backward<'a> {
    cpu: &'a mut Cpu,
    call: Call<'a>,
    wanted: Wanted,
    given: Given<'a>,
    piece: Range<usize>,
    /// Of the gradients of k and v.
    of_keys: Precision,
    /// Of q, k and v.
    gradients: [Option<Bytes>; 3],
    bias: Option<BiasSums>,
}

impl<'a> Backward<'a> {
    /// The gradients of k and v are rounded to `of_keys`.
    pub(crate) fn new(
        cpu: &'a mut Cpu,
        call: Call<'a>,
        upstream: &'a Upstream<Bytes>,
        (wanted, of_keys): (Wanted, Precision),
    ) -> Result<Self> {
        let Dimensions { batch, heads, kv_heads, queries, keys, head_dim, value_dim } = call.dims;
        let zeros = |wanted: bool, shape: [usize; 4], precision| {
            wanted.then(|| floats::zeros(&shape, precision)).transpose()
        };
        let bias = call.options.bias.as_ref().filter(|(bias, _)| wanted.bias && !bias.is_flat());
        let bias = bias.map(|(bias, _)| BiasSums::new(bias.shape, &call.dims)).transpose()?;
        Ok(Self {
            cpu,
            call,
            wanted,
            given: Given::new(upstream, call.precision)?,
            piece: 0..0,
            of_keys,
            gradients: [
                zeros(wanted.q, [batch, heads, queries, head_dim], call.precision)?,
                zeros(wanted.k, [batch, kv_heads, keys, head_dim], of_keys)?,
                zeros(wanted.v, [batch, kv_heads, keys, value_dim], of_keys)?,
            ],
            bias,
        })
    }

    /// The gradients of q, k and v, then of the sinks and the bias, which are f32.
    pub(crate) fn into_results(self) -> Result<[Option<Bytes>; 5]> {
        let Self { call: Call { dims, options, .. }, given, gradients: [q, k, v], .. } = self;
        let rows = || Ok((0..).map(|row| given.terms(row, dims.value_dim)));
        let RowGradients { sinks, flat_bias } =
            RowGradients::new(&dims, options, self.wanted, rows)?;
        let bias = self.bias.map(BiasSums::into_values).or(flat_bias);
        Ok([q, k, v, sinks.map(Bytes::from_elems), bias.map(Bytes::from_elems)])
    }
}

/// Cuts `values`, rows of `len` each, into `side` parts at the bounds of [`part`].
fn cut(
    mut values: Option<&mut [f32]>,
    rows: usize,
    len: usize,
    side: usize,
) -> Vec<Option<&mut [f32]>> {
    (0..side)
        .map(|index| values.as_mut()?.split_off_mut(..part(rows, side, index).len() * len))
        .collect()
}

fn part(count: usize, side: usize, index: usize) -> Range<usize> {
    let bound = |index: usize| (count as u64 * index as u64 / side as u64) as usize;
    bound(index)..bound(index + 1)
}

impl Kernel for Backward<'_> {
    type Storage = Bytes;

    fn needs(&self) -> Needs {
        Needs { positions: self.call.options.use_positions(), sums: [self.wanted.k, self.wanted.v] }
    }

    fn begin(&mut self, units: Range<usize>) -> Result<()> {
        self.piece = units;
        let (call, Cpu { isa, workers, state, .. }) = (&self.call, &mut *self.cpu);
        let (tiles, len, given) = (call.tiling.tiles(), cell::state_len(call), &self.given);
        let state = state.get(self.piece.len() * tiles * len)?;
        let tasks = state.chunks_exact_mut(len).enumerate().map(|(index, state)| {
            let (unit, tile) = (self.piece.start + index / tiles, index % tiles);
            Opening { call, given, unit, tile, state }
        });
        workers.run(tasks.collect(), Opening::scratch_lens(call).iter().sum(), |task, scratch| {
            isa.run((task, scratch));
            Ok(())
        })
    }

    fn update(&mut self, block: &Block<Bytes>, sums: Sums<Bytes>, monitor: Monitor) -> Result<()> {
        let (call, Cpu { isa, workers, state, .. }) = (&self.call, &mut *self.cpu);
        let (tiling, tiles, len) = (&call.tiling, call.tiling.tiles(), cell::state_len(call));
        let shared = Shared {
            blocking: Blocking::backward(call),
            grad_out: self.given.grad_out,
            wants_q: self.wanted.q,
            bias: self.bias.as_ref(),
            monitor,
        };
        let mut state = state.get(self.piece.len() * tiles * len)?;
        let mut sums = sums.map(|sums| sums.map(|bytes| bytemuck::cast_slice_mut::<_, f32>(bytes)));
        let columns = [call.dims.head_dim, call.dims.value_dim];

        let scratch_len = cell::scratch_lens(call, shared.blocking).iter().sum();

        let mut squares = Vec::new();
        for visit in Visit::all(call, &self.piece, block)? {
            let keys = visit.unit.rows.len();
            let side =
                (tiling.group * tiling.rows / CELL_QUERIES).min(keys / CELL_KEYS).clamp(1, SIDE);
            let by_query = cut(state.split_off_mut(..tiles * len), tiles, len, side);
            let by_key = [0, 1].map(|array| {
                let own =
                    sums[array].as_mut().and_then(|all| all.split_off_mut(..keys * columns[array]));
                cut(own, keys, columns[array], side)
            });
            squares.push((visit, by_query, by_key));
        }

        // Units may share elements of the bias, so with its gradient they take turns.
        for squares in squares.chunks_mut(if self.bias.is_some() { 1 } else { usize::MAX }) {
            for round in 0..squares.iter().map(|square| square.1.len()).max().unwrap_or(0) {
                let mut cells = Vec::new();
                for (visit, by_query, [of_keys, of_values]) in squares.iter_mut() {
                    let (visit, unit, side) = (*visit, visit.unit, by_query.len());
                    let by_key =
                        of_keys.iter_mut().zip(of_values).enumerate().filter(|_| round < side);
                    let (wrapped, first) = by_query.split_at_mut(round % side);
                    for ((column, (of_keys, of_values)), state) in
                        by_key.zip(first.iter_mut().chain(wrapped))
                    {
                        let (tiles, keys) = (
                            part(tiles, side, (column + round) % side),
                            part(unit.rows.len(), side, column),
                        );
                        let keys = Interval::new(keys.start, keys.end);
                        let pairs = tiling.pairs(tiles.clone(), unit.ranges, keys);
                        if let Some(state) = state.as_deref_mut().filter(|_| pairs > 0) {
                            let sums = [of_keys.as_deref_mut(), of_values.as_deref_mut()];
                            cells.push((
                                pairs,
                                Cell { shared: &shared, visit, tiles, keys, state, sums },
                            ));
                        }
                    }
                }
                cells.sort_by_key(|&(pairs, _)| Reverse(pairs));
                workers.run(cells, scratch_len, |(_, cell), scratch| isa.run((cell, scratch)))?;
            }
        }
        Ok(())
    }

    fn finish(&mut self, sums: Sums<Bytes>) -> Result<()> {
        let (call, Cpu { isa, workers, state, .. }) = (&self.call, &mut *self.cpu);
        let (Dimensions { keys, head_dim, value_dim, .. }, len) =
            (call.dims, cell::state_len(call));
        let [of_q, of_k, of_v] = &mut self.gradients;
        for ((sums, gradient), columns) in
            sums.into_iter().zip([of_k, of_v]).zip([head_dim, value_dim])
        {
            if let (Some(sums), Some(gradient)) = (sums, gradient) {
                let (count, size) =
                    (self.piece.len() * keys * columns, self.of_keys.element().size());
                let target =
                    &mut gradient[self.piece.start * keys * columns * size..][..count * size];
                floats::narrow(&bytemuck::cast_slice(sums)[..count], self.of_keys, target);
            }
        }
        let Some(of_q) = of_q else { return Ok(()) };
        let (tiling, tiles) = (&call.tiling, call.tiling.tiles());
        let mut state = state.get(self.piece.len() * tiles * len)?;
        let row = RowType { precision: call.precision, columns: head_dim };
        let mut target = Target::new(of_q, row, tiling, self.piece.start);
        let mut tasks = Vec::new();
        for mut outlet in self.piece.clone().map(|_| target.next_unit()) {
            for first in (0..tiles).step_by(MAX_BAND) {
                let tiles = first..tiles.min(first + MAX_BAND);
                let state = state.split_off_mut(..tiles.len() * len).unwrap_or_default();
                tasks.push(Closing {
                    call,
                    outlet: outlet.split(tiling, tiles.clone()),
                    tiles,
                    state,
                });
            }
        }
        workers.run(tasks, len, |task, scratch| {
            isa.run((task, scratch));
            Ok(())
        })
    }
}
