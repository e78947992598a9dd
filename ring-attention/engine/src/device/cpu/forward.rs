//! The forward pass: its state, its schedule, and its results.

use std::{cmp::Reverse, ops::Range, sync::MutexGuard};

use super::{
    blocking::Blocking,
    decode,
    epilogue::Target,
    params::{CpuParams, HeadArray, HeadBlock},
    q_block::{self, QBlock, state_len},
    workers::Workspace,
};
use crate::{
    device::{Goal, HeadRows, Kernel, KvBlock, KvGradients, Monitor, Outputs, ViewMut},
    error::Result,
    spec::{Interval, Kv},
};

pub(super) struct ForwardKernel<'a> {
    params: CpuParams<'a>,
    /// Whether the decode kernel takes the blocks.
    decodes: bool,
    progress: Progress<'a>,
}

/// What changes as the blocks go by.
struct Progress<'a> {
    workspace: MutexGuard<'a, Workspace>,
    kv_heads: Range<usize>,
    /// Whether the results of the chunk are written.
    done: bool,
    /// Whether the running state still has to be reset.
    fresh: bool,
    goal: Goal,
    targets: Outputs<Target<'a>>,
}

impl<'a> ForwardKernel<'a> {
    /// The decode kernel takes jobs in which a K/V head has at most `decode_tiles` tiles of queries.
    pub(super) fn new(
        workspace: MutexGuard<'a, Workspace>,
        params: CpuParams<'a>,
        goal: Goal,
        outputs: Outputs<ViewMut<'a>>,
        decode_tiles: usize,
    ) -> Result<Self> {
        // The decode kernel adds a score's terms in another order than the backward pass does.
        let decodes = (1..=decode_tiles).contains(&params.tiling.tiles()) && goal != Goal::Training;
        let targets = outputs.try_map(|output| Target::new(output, &params.tiling))?;
        let progress =
            Progress { workspace, kv_heads: 0..0, done: false, fresh: true, goal, targets };
        Ok(Self { params, decodes, progress })
    }
}

impl<'a> Progress<'a> {
    /// Takes every tile of the kv_heads through its `heads`, and writes the results if they are the `last`.
    fn sweep<'v>(
        &mut self,
        params: &CpuParams,
        heads: impl Iterator<Item = HeadBlock<'v>>,
        last: bool,
        monitor: Monitor,
    ) -> Result<()> {
        let Workspace { isa, workers, state, .. } = &mut *self.workspace;
        let (tiling, tiles, len) = (&params.tiling, params.tiling.tiles(), state_len(params));
        let (fresh, blocking) = (std::mem::take(&mut self.fresh), Blocking::forward(params));
        let kept = (!(fresh && last)).then(|| state.get(self.kv_heads.len() * tiles * len));
        let mut kept = kept.transpose()?;
        self.done = last;

        // Narrower q_blocks, where wide ones would be too few to share out evenly.
        let shares = if workers.threads() > 1 { 4 * workers.threads() } else { 1 };
        let per_block = (self.kv_heads.len() * tiles / shares).clamp(1, blocking.tiles_per_block);
        let mut q_blocks = Vec::new();
        for head in heads {
            for first in (0..tiles).step_by(per_block) {
                let tiles = first..tiles.min(first + per_block);
                let state = kept.as_mut().and_then(|all| all.split_off_mut(..tiles.len() * len));
                let epilogue =
                    |target: &mut Target<'a>| target.epilogue(tiling, head.number, tiles.clone());
                let epilogues = last.then(|| self.targets.as_mut().map(epilogue));
                let keys = Interval::new(0, head.unit.rows.len());
                let pairs = tiling.pairs(tiles.clone(), head.unit.ranges, keys);
                if fresh || last || pairs > 0 {
                    q_blocks.push((
                        pairs,
                        QBlock { head, blocking, tiles, fresh, state, goal: self.goal, epilogues },
                    ));
                }
            }
        }
        if workers.threads() > 1 {
            q_blocks.sort_by_key(|&(pairs, _)| Reverse(pairs));
        }
        let scratch = q_block::scratch_lens(params, blocking).iter().sum();
        workers.run(q_blocks, scratch, |(pairs, band), scratch| {
            isa.run((band, scratch));
            monitor(pairs)
        })
    }
}

impl Kernel<[u8]> for ForwardKernel<'_> {
    fn name(&self) -> &'static str {
        self.progress.workspace.isa.name()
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
        let Self { params, progress, .. } = self;
        let heads = HeadBlock::all(params, &progress.kv_heads, block)?;
        if self.decodes {
            let (kv_heads, fresh) =
                (progress.kv_heads.clone(), std::mem::take(&mut progress.fresh));
            return decode::update(
                &mut progress.workspace,
                params,
                kv_heads,
                fresh,
                heads,
                monitor,
            );
        }
        progress.sweep(params, heads, block.last, monitor)
    }

    fn end_chunk(&mut self) -> Result<()> {
        let Self { params, progress, .. } = self;
        if progress.done {
            return Ok(());
        }
        // The results are written after a last block, so it is given one without keys.
        let (params, arrays) = (&*params, Kv { k: HeadArray::EMPTY, v: HeadArray::EMPTY });
        let unit = &HeadRows { rows: 0..0, starts: Kv::default(), ranges: &[], positions: &[] };
        let heads =
            progress.kv_heads.clone().map(|number| HeadBlock { params, number, unit, arrays });
        progress.sweep(params, heads, true, &|_| Ok(()))
    }
}
