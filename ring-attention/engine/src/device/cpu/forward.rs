//! The forward pass: cuts each K/V block's work into tasks, and hands those to the threads.

use std::{cmp::Reverse, ops::Range, sync::MutexGuard};

use smallvec::SmallVec;

use super::{
    arithmetic::Arithmetic,
    blocking::Blocking,
    decode,
    epilogue::Target,
    head_array::HeadArray,
    host::Kernels,
    isa::Isa,
    params::{CpuParams, HeadBlock},
    q_block::{QBlock, state_len},
    tile::QueryTiles,
    workers::{WithScratch, Workspace},
};
use crate::{
    device::{Goal, HeadRows, Kernel, KvBlock, KvGradients, Monitor, Outputs, Params, ViewMut},
    error::Result,
    spec::{Interval, Kv, PageTable, RangeTable},
};

pub(super) struct ForwardKernel<'a> {
    /// One for each sequence of a packed step, and else just one.
    groups: SmallVec<[QueryGroup<'a>; 1]>,
    progress: Progress<'a>,
}

/// Neighbouring queries, which have tiles of their own and take the kernel that suits their number.
struct QueryGroup<'a> {
    params: CpuParams<'a>,
    decodes: bool,
}

/// The part of the kernel that changes from one K/V block to the next.
struct Progress<'a> {
    workspace: MutexGuard<'a, Workspace>,
    /// The decode kernel's instructions.
    isa: Isa,
    kv_heads: Range<usize>,
    /// Whether the results of the current head chunk have been written.
    done: bool,
    /// Whether the running state still has to be reset.
    fresh: bool,
    goal: Goal,
    targets: Outputs<Target<'a>>,
}

impl<'a> ForwardKernel<'a> {
    pub(super) fn new(
        workspace: MutexGuard<'a, Workspace>,
        kernels: Kernels,
        given: Params<'a, [u8]>,
        goal: Goal,
        outputs: Outputs<ViewMut<'a>>,
    ) -> Result<Self> {
        let Kernels { isa, has_decode, has_integers, .. } = kernels;
        let general = match given.quantization {
            Some(_) => Arithmetic::Widened(isa),
            None => kernels.arithmetic(given.precision),
        };
        let (all, mut start) = (CpuParams::new(given, general)?, 0);
        let groups = given.cuts.iter().chain([&given.dims.queries]).map(|&end| {
            let rows = std::mem::replace(&mut start, end)..end;
            // Training needs both passes to round each score alike, and the decode kernel adds a
            // score's terms in another order than the backward pass does.
            let decodes = has_decode
                && goal != Goal::Training
                && decode::is_faster(general, all.tiling.heads_per_kv * rows.len());
            let arithmetic = if decodes { Arithmetic::Widened(isa) } else { general };
            let tiling = QueryTiles::new(&given.dims, rows, arithmetic.width());
            QueryGroup { params: CpuParams { arithmetic, tiling, has_integers, ..all }, decodes }
        });
        let groups = groups.collect();
        let targets = outputs.try_map(|output| Target::new(output, &all.tiling))?;
        let progress =
            Progress { workspace, isa, kv_heads: 0..0, done: false, fresh: true, goal, targets };
        Ok(Self { groups, progress })
    }
}

impl<'a> Progress<'a> {
    /// Folds one K/V block, given as its `heads`, into the running state of every query of the head
    /// chunk. If it is the `last` block, this also writes the results.
    fn sweep<'v>(
        &mut self,
        groups: &'v [QueryGroup],
        heads: impl Iterator<Item = HeadBlock<'v>> + Clone,
        last: bool,
        monitor: Monitor,
    ) -> Result<()> {
        let Workspace { workers, state, decode_state, part_states } = &mut *self.workspace;
        let (fresh, count) = (std::mem::take(&mut self.fresh), self.kv_heads.len());
        self.done = last;
        let sum = |decodes: bool, len: fn(&CpuParams) -> usize| -> usize {
            let groups = groups.iter().filter(|group| group.decodes == decodes);
            count * groups.map(|group| len(&group.params)).sum::<usize>()
        };
        let each = heads.flat_map(|head| {
            groups.iter().map(move |it| (HeadBlock { params: &it.params, ..head }, it.decodes))
        });

        let (mut rest, mut decoded) = (decode_state.get(sum(true, decode::state_len))?, Vec::new());
        for (head, _) in each.clone().filter(|&(_, decodes)| decodes) {
            let states = rest.split_off_mut(..decode::state_len(head.params)).unwrap_or_default();
            if fresh {
                decode::reset(head.params, states);
            }
            decoded.push((head, states));
        }
        decode::update(self.isa, workers, part_states, &mut decoded, monitor)?;

        // If this is the only block, the running state never leaves each thread's scratch memory.
        let all_states = sum(false, |it| it.tiling.tiles() * state_len(it));
        let mut kept = (!(fresh && last)).then(|| state.get(all_states)).transpose()?;
        // Q blocks are made smaller if full ones would be too few to keep all threads evenly busy.
        let least_blocks = if workers.threads() > 1 { 4 * workers.threads() } else { 1 };
        let even = sum(false, |it| it.tiling.tiles()) / least_blocks;
        let (mut decoded, mut q_blocks) = (decoded.into_iter(), Vec::new());
        for (head @ HeadBlock { params, kv_head, head_rows, .. }, decodes) in each {
            let (tiling, tiles) = (&params.tiling, params.tiling.tiles());
            let mut epilogues = |tiles: Range<usize>| {
                let epilogue = |it: &mut Target<'a>| it.epilogue(tiling, kv_head, tiles.clone());
                last.then(|| self.targets.as_mut().map(epilogue))
            };
            if decodes {
                if let Some(((_, states), epilogues)) = decoded.next().zip(epilogues(0..tiles)) {
                    decode::finalize(head, states, self.goal, epilogues);
                }
                continue;
            }
            let (blocking, len) = (Blocking::forward(params, head.is_strided()), state_len(params));
            let per_block = even.clamp(1, blocking.tiles_per_block);
            for first in (0..tiles).step_by(per_block) {
                let tiles = first..tiles.min(first + per_block);
                let state = kept.as_mut().and_then(|all| all.split_off_mut(..tiles.len() * len));
                let (epilogues, goal) = (epilogues(tiles.clone()), self.goal);
                let keys = Interval::new(0, head_rows.rows.len());
                let pairs = tiling.pairs(tiles.clone(), head_rows.ranges, keys);
                if fresh || last || pairs > 0 {
                    q_blocks.push((
                        pairs,
                        QBlock { head, blocking, tiles, fresh, state, goal, epilogues },
                    ));
                }
            }
        }
        if workers.threads() > 1 {
            // The largest tasks start first, so that the threads finish at about the same time.
            q_blocks.sort_by_key(|&(pairs, _)| Reverse(pairs));
        }
        workers.run(q_blocks, |(pairs, task), scratch| {
            task.head.params.arithmetic.run(WithScratch { task, scratch })?;
            monitor(pairs)
        })
    }
}

impl Kernel<[u8]> for ForwardKernel<'_> {
    fn name(&self) -> &'static str {
        let general = self.groups.iter().find(|group| !group.decodes);
        general.unwrap_or(&self.groups[0]).params.arithmetic.name()
    }

    fn begin_chunk(&mut self, kv_heads: Range<usize>) -> Result<()> {
        let progress = &mut self.progress;
        (progress.kv_heads, progress.fresh, progress.done) = (kv_heads, true, false);
        Ok(())
    }

    fn update(
        &mut self,
        block: &KvBlock<[u8]>,
        _: KvGradients<[u8]>,
        monitor: Monitor,
    ) -> Result<()> {
        let Self { groups, progress } = self;
        let heads = HeadBlock::all(&groups[0].params, &progress.kv_heads, block)?;
        progress.sweep(groups, heads, block.last, monitor)
    }

    fn end_chunk(&mut self) -> Result<()> {
        let Self { groups, progress } = self;
        if progress.done {
            return Ok(());
        }
        // Only the sweep over a last block writes the results. There has been none, so sweep over
        // an empty block.
        let (params, arrays) = (&groups[0].params, Kv { k: HeadArray::EMPTY, v: HeadArray::EMPTY });
        let head_rows = &HeadRows {
            rows: 0..0,
            starts: Kv::default(),
            pages: PageTable::default(),
            ranges: &RangeTable::default(),
            positions: &[],
        };
        let head = |kv_head| HeadBlock { params, kv_head, head_rows, arrays };
        progress.sweep(groups, progress.kv_heads.clone().map(head), true, &|_| Ok(()))
    }
}
