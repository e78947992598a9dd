//! The backward pass: cuts each K/V block's work into (Q, KV) blocks, and hands those to the
//! threads.
//!
//! A query's gradient sums over keys, and a key's over queries, so two threads must share neither.
//! The queries and the keys of each K/V head are therefore cut into equally many parts, which makes
//! a square grid of (Q, KV) blocks. Each round runs one wrapped diagonal of that grid. The grid
//! depends on the sizes alone, so every sum has the same order with any number of threads.

use std::{cmp::Reverse, ops::Range, sync::MutexGuard};

use super::{
    bias::BiasSums,
    blocking::{Blocking, MAX_TILES},
    epilogue::Target,
    params::{CpuParams, HeadBlock},
    qk_block::{self, QkBlock, SharedByBlocks},
    row_state::{RowEpilogue, RowPrologue, UpstreamFloats},
    workers::{WithScratch, Workspace},
};
use crate::{
    device::{
        Kernel, KernelGradients, KvBlock, KvGradients, Monitor, RowGradients, Upstream, View,
    },
    error::Result,
    spec::{Interval, Kv},
};

/// The most (Q, KV) blocks along a side of the grid.
const MAX_SIDE: usize = 64;
/// The fewest queries in a (Q, KV) block, unless the grid has only one.
const MIN_BLOCK_QUERIES: usize = 256;
/// The fewest keys, likewise. Each (Q, KV) block transposes its queries anew, so it needs enough
/// keys to make that worthwhile.
const MIN_BLOCK_KEYS: usize = 768;

pub(super) struct BackwardKernel<'a> {
    workspace: MutexGuard<'a, Workspace>,
    params: CpuParams<'a>,
    upstream: UpstreamFloats<'a>,
    kv_heads: Range<usize>,
    grad_q: Option<Target<'a>>,
    /// The gradient of the bias, if it is wanted and the bias has an element for each key.
    bias: Option<BiasSums<'a>>,
    /// The gradients of the sinks and of a flat bias. They follow from each query's softmax alone,
    /// and are written at the end.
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

/// The first `count` f32 values of `memory`, which must be aligned for f32 unless `count` is 0.
fn first_floats(memory: &mut [u8], count: usize) -> &mut [f32] {
    bytemuck::try_cast_slice_mut(&mut memory[..count * size_of::<f32>()]).unwrap_or_default()
}

/// One K/V head's square grid of (Q, KV) blocks, with the memory that they add to.
struct Grid<'a> {
    head: HeadBlock<'a>,
    /// For each row of the grid, the state of its tiles.
    by_query: Vec<Option<&'a mut [f32]>>,
    /// For each column, the gradients of its keys and of its values, where they are wanted.
    by_key: Kv<Vec<Option<&'a mut [f32]>>>,
}

/// Cuts `values`, which has `rows` rows of `len` elements, into `side` parts at the bounds that
/// [`part`] gives.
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

/// The `index`th of `side` nearly equal parts of `0..count`.
fn part(count: usize, side: usize, index: usize) -> Range<usize> {
    let bound = |index: usize| (count as u64 * index as u64 / side as u64) as usize;
    bound(index)..bound(index + 1)
}

impl Kernel<[u8]> for BackwardKernel<'_> {
    fn name(&self) -> &'static str {
        self.params.arithmetic.name()
    }

    fn begin_chunk(&mut self, kv_heads: Range<usize>) -> Result<()> {
        self.kv_heads = kv_heads;
        let (params, Workspace { workers, state, .. }) = (&self.params, &mut *self.workspace);
        let (tiles, len, upstream) =
            (params.tiling.tiles(), qk_block::state_len(params), &self.upstream);
        let state = state.get(self.kv_heads.len() * tiles * len)?;
        let tasks = state.chunks_exact_mut(len).enumerate().map(|(index, state)| {
            let (kv_head, tile) = (self.kv_heads.start + index / tiles, index % tiles);
            RowPrologue { params, upstream, kv_head, tile, state }
        });
        workers.run(tasks.collect(), |task, scratch| {
            params.arithmetic.run(WithScratch { task, scratch })
        })
    }

    fn update(
        &mut self,
        block: &KvBlock<[u8]>,
        gradients: KvGradients<[u8]>,
        monitor: Monitor,
    ) -> Result<()> {
        let (params, Workspace { workers, state, .. }) = (&self.params, &mut *self.workspace);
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
        let mut sums = gradients.map(|sums| sums.map(bytemuck::cast_slice_mut::<_, f32>));
        let columns = params.dims.kv_columns();

        let mut grids = Vec::new();
        for head in HeadBlock::all(params, &self.kv_heads, block)? {
            let keys = head.head_rows.rows.len();
            let side = (tiling.heads_per_kv * tiling.rows / MIN_BLOCK_QUERIES)
                .min(keys / MIN_BLOCK_KEYS)
                .clamp(1, MAX_SIDE);
            let by_query = cut(state.split_off_mut(..tiles * len), tiles, len, side);
            let by_key = sums.as_mut().zip(columns).map(|(sums, columns)| {
                let own = sums.as_mut().and_then(|all| all.split_off_mut(..keys * columns));
                cut(own, keys, columns, side)
            });
            grids.push(Grid { head, by_query, by_key });
        }

        // K/V heads may share elements of the bias, so when its gradient is wanted they run one
        // after another.
        for grids in grids.chunks_mut(if self.bias.is_some() { 1 } else { usize::MAX }) {
            for round in 0..grids.iter().map(|grid| grid.by_query.len()).max().unwrap_or(0) {
                let mut qk_blocks = Vec::new();
                for Grid { head, by_query, by_key } in grids.iter_mut() {
                    let (head, head_rows, side) = (*head, head.head_rows, by_query.len());
                    let by_key =
                        by_key.k.iter_mut().zip(&mut by_key.v).enumerate().filter(|_| round < side);
                    let (wrapped, first) = by_query.split_at_mut(round % side);
                    for ((column, (of_keys, of_values)), state) in
                        by_key.zip(first.iter_mut().chain(wrapped))
                    {
                        let (tiles, keys) = (
                            part(tiles, side, (column + round) % side),
                            part(head_rows.rows.len(), side, column),
                        );
                        let keys = Interval::new(keys.start, keys.end);
                        let pairs = tiling.pairs(tiles.clone(), head_rows.ranges, keys);
                        if let Some(state) = state.as_deref_mut().filter(|_| pairs > 0) {
                            let sums =
                                Kv { k: of_keys.as_deref_mut(), v: of_values.as_deref_mut() };
                            qk_blocks.push((
                                pairs,
                                QkBlock { shared: &shared, head, tiles, keys, state, sums },
                            ));
                        }
                    }
                }
                qk_blocks.sort_by_key(|&(pairs, _)| Reverse(pairs));
                workers.run(qk_blocks, |(_, task), scratch| {
                    params.arithmetic.run(WithScratch { task, scratch })
                })?;
            }
        }
        Ok(())
    }

    fn end_chunk(&mut self) -> Result<()> {
        let Some(grad_q) = &mut self.grad_q else { return Ok(()) };
        let (params, Workspace { workers, state, .. }) = (&self.params, &mut *self.workspace);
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
        workers.run(tasks, |task, scratch| params.arithmetic.run(WithScratch { task, scratch }))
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
