//! The backward pass: its state, its schedule, and its results.
//!
//! A query's gradient sums over keys, and a key's over queries. So each unit is cut into a square of
//! qk_blocks, which run in rounds in which no two share a query or a key. The square depends on the sizes
//! alone, so every sum has a fixed order whatever the threads.

use std::{cmp::Reverse, ops::Range, sync::MutexGuard};

use super::{
    bias::BiasSums,
    blocking::{Blocking, MAX_TILES},
    epilogue::Target,
    params::{CpuParams, HeadBlock},
    qk_block::{self, QkBlock, SharedByBlocks},
    row_state::{RowEpilogue, RowPrologue, UpstreamFloats},
    workers::Workspace,
};
use crate::{
    device::{
        Kernel, KernelGradients, KvBlock, KvGradients, Monitor, RowGradients, Upstream, View,
    },
    error::Result,
    spec::Interval,
};

/// The most qk_blocks along a side, and the fewest queries and keys in one. Each cell transposes its
/// queries anew, so it needs enough keys to make that worth it.
const SIDE: usize = 64;
const BLOCK_QUERIES: usize = 256;
const BLOCK_KEYS: usize = 768;

pub(super) struct BackwardKernel<'a> {
    workspace: MutexGuard<'a, Workspace>,
    params: CpuParams<'a>,
    upstream: UpstreamFloats<'a>,
    kv_heads: Range<usize>,
    grad_q: Option<Target<'a>>,
    /// Of a bias that has an element for each key.
    bias: Option<BiasSums<'a>>,
    /// Those that follow from each query's softmax alone, and are written at the end.
    by_row: KernelGradients<'a, [u8]>,
}

impl<'a> BackwardKernel<'a> {
    pub(super) fn new(
        workspace: MutexGuard<'a, Workspace>,
        params: CpuParams<'a>,
        upstream: Upstream<View<'a>>,
        mut gradients: KernelGradients<'a, [u8]>,
    ) -> Result<Self> {
        let grad_q =
            gradients.q.take().map(|view| Target::new(view, &params.tiling)).transpose()?;
        let by_key = params.given.bias.as_ref().filter(|bias| !bias.is_flat());
        let bias = by_key.and_then(|bias| {
            let shape = bias.view.shape();
            let result = first_floats(gradients.bias.take()?, shape.iter().product());
            Some(BiasSums::new(result, shape, &params.dims))
        });
        let (bias, upstream) = (bias.transpose()?, UpstreamFloats::new(upstream)?);
        Ok(Self { workspace, params, upstream, kv_heads: 0..0, grad_q, bias, by_row: gradients })
    }
}

/// The first so many f32 values of `memory`, which is aligned for them if there are any.
fn first_floats(memory: &mut [u8], count: usize) -> &mut [f32] {
    bytemuck::try_cast_slice_mut(&mut memory[..count * size_of::<f32>()]).unwrap_or_default()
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

impl Kernel<[u8]> for BackwardKernel<'_> {
    fn name(&self) -> &'static str {
        self.workspace.isa.name()
    }

    fn begin_chunk(&mut self, kv_heads: Range<usize>) -> Result<()> {
        self.kv_heads = kv_heads;
        let (params, Workspace { isa, workers, state, .. }) = (&self.params, &mut *self.workspace);
        let (tiles, len, upstream) =
            (params.tiling.tiles(), qk_block::state_len(params), &self.upstream);
        let state = state.get(self.kv_heads.len() * tiles * len)?;
        let tasks = state.chunks_exact_mut(len).enumerate().map(|(index, state)| {
            let (unit, tile) = (self.kv_heads.start + index / tiles, index % tiles);
            RowPrologue { params, upstream, unit, tile, state }
        });
        workers.run(
            tasks.collect(),
            RowPrologue::scratch_lens(params).iter().sum(),
            |task, scratch| {
                isa.run((task, scratch));
                Ok(())
            },
        )
    }

    fn update(
        &mut self,
        block: &KvBlock<[u8]>,
        gradients: KvGradients<[u8]>,
        monitor: Monitor,
    ) -> Result<()> {
        let (params, Workspace { isa, workers, state, .. }) = (&self.params, &mut *self.workspace);
        let (tiling, tiles, len) =
            (&params.tiling, params.tiling.tiles(), qk_block::state_len(params));
        let shared = SharedByBlocks {
            blocking: Blocking::backward(params),
            grad_out: self.upstream.grad_out,
            wants_q: self.grad_q.is_some(),
            bias: self.bias.as_ref(),
            monitor,
        };
        let mut state = state.get(self.kv_heads.len() * tiles * len)?;
        let mut sums =
            [gradients.k, gradients.v].map(|sums| sums.map(bytemuck::cast_slice_mut::<_, f32>));
        let columns = [params.dims.head_dim, params.dims.value_dim];

        let scratch_len = qk_block::scratch_lens(params, shared.blocking).iter().sum();

        let mut squares = Vec::new();
        for head in HeadBlock::all(params, &self.kv_heads, block)? {
            let keys = head.unit.rows.len();
            let side =
                (tiling.group * tiling.rows / BLOCK_QUERIES).min(keys / BLOCK_KEYS).clamp(1, SIDE);
            let by_query = cut(state.split_off_mut(..tiles * len), tiles, len, side);
            let by_key = [0, 1].map(|array| {
                let own =
                    sums[array].as_mut().and_then(|all| all.split_off_mut(..keys * columns[array]));
                cut(own, keys, columns[array], side)
            });
            squares.push((head, by_query, by_key));
        }

        // Units may share elements of the bias, so with its gradient they take turns.
        for squares in squares.chunks_mut(if self.bias.is_some() { 1 } else { usize::MAX }) {
            for round in 0..squares.iter().map(|square| square.1.len()).max().unwrap_or(0) {
                let mut qk_blocks = Vec::new();
                for (head, by_query, [of_keys, of_values]) in squares.iter_mut() {
                    let (head, unit, side) = (*head, head.unit, by_query.len());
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
                            qk_blocks.push((
                                pairs,
                                QkBlock { shared: &shared, head, tiles, keys, state, sums },
                            ));
                        }
                    }
                }
                qk_blocks.sort_by_key(|&(pairs, _)| Reverse(pairs));
                workers
                    .run(qk_blocks, scratch_len, |(_, cell), scratch| isa.run((cell, scratch)))?;
            }
        }
        Ok(())
    }

    fn end_chunk(&mut self) -> Result<()> {
        let Some(grad_q) = &mut self.grad_q else { return Ok(()) };
        let (params, Workspace { isa, workers, state, .. }) = (&self.params, &mut *self.workspace);
        let (tiling, tiles, len) =
            (&params.tiling, params.tiling.tiles(), qk_block::state_len(params));
        let mut state = state.get(self.kv_heads.len() * tiles * len)?;
        let mut tasks = Vec::new();
        for kv_head in self.kv_heads.clone() {
            for first in (0..tiles).step_by(MAX_TILES) {
                let tiles = first..tiles.min(first + MAX_TILES);
                let state = state.split_off_mut(..tiles.len() * len).unwrap_or_default();
                tasks.push(RowEpilogue {
                    params,
                    epilogue: grad_q.epilogue(tiling, kv_head, tiles),
                    state,
                });
            }
        }
        workers.run(tasks, len, |task, scratch| {
            isa.run((task, scratch));
            Ok(())
        })
    }

    fn finish(&mut self) -> Result<()> {
        self.bias.take().into_iter().for_each(BiasSums::finish);
        let terms = || Ok(|query| self.upstream.terms(query));
        let sums = RowGradients::new(&self.params.given, &self.by_row, terms)?;
        sums.write_sinks(&mut self.by_row);
        if let (Some(sums), Some(result)) = (sums.flat_bias, &mut self.by_row.bias) {
            first_floats(result, sums.len()).copy_from_slice(&sums);
        }
        Ok(())
    }
}
