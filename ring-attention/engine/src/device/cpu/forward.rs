//! The forward pass: cuts each K/V block's work into Q blocks, and hands those to the threads.

use std::{cmp::Reverse, ops::Range, sync::MutexGuard};

use super::{
    blocking::Blocking,
    decode,
    epilogue::Target,
    isa::Isa,
    params::{CpuParams, HeadArray, HeadBlock},
    q_block::{QBlock, state_len},
    workers::{WithScratch, Workspace},
};
use crate::{
    device::{Goal, HeadRows, Kernel, KvBlock, KvGradients, Monitor, Outputs, ViewMut},
    error::Result,
    spec::{Interval, Kv, RangeTable},
};

pub(super) struct ForwardKernel<'a> {
    params: CpuParams<'a>,
    /// The decode kernel's instructions, if the K/V blocks go to that.
    decodes: Option<Isa>,
    progress: Progress<'a>,
}

/// The part of the kernel that changes from one K/V block to the next.
struct Progress<'a> {
    workspace: MutexGuard<'a, Workspace>,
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
        params: CpuParams<'a>,
        goal: Goal,
        outputs: Outputs<ViewMut<'a>>,
        decodes: Option<Isa>,
    ) -> Result<Self> {
        let targets = outputs.try_map(|output| Target::new(output, &params.tiling))?;
        let progress =
            Progress { workspace, kv_heads: 0..0, done: false, fresh: true, goal, targets };
        Ok(Self { params, decodes, progress })
    }
}

impl<'a> Progress<'a> {
    /// Folds one K/V block, given as its `heads`, into the running state of every tile of the head
    /// chunk. If it is the `last` block, this also writes the results.
    fn sweep<'v>(
        &mut self,
        params: &CpuParams,
        heads: impl Iterator<Item = HeadBlock<'v>>,
        last: bool,
        monitor: Monitor,
    ) -> Result<()> {
        let Workspace { workers, state, .. } = &mut *self.workspace;
        let (tiling, tiles, len) = (&params.tiling, params.tiling.tiles(), state_len(params));
        let mut heads = heads.peekable();
        let blocking = Blocking::forward(params, heads.peek().is_some_and(HeadBlock::is_strided));
        let fresh = std::mem::take(&mut self.fresh);
        // If this is the only block, the running state never leaves each thread's scratch memory.
        let kept = (!(fresh && last)).then(|| state.get(self.kv_heads.len() * tiles * len));
        let mut kept = kept.transpose()?;
        self.done = last;

        // Q blocks are made smaller if full ones would be too few to keep all threads evenly busy.
        let least_blocks = if workers.threads() > 1 { 4 * workers.threads() } else { 1 };
        let per_block =
            (self.kv_heads.len() * tiles / least_blocks).clamp(1, blocking.tiles_per_block);
        let mut q_blocks = Vec::new();
        for head in heads {
            for first in (0..tiles).step_by(per_block) {
                let tiles = first..tiles.min(first + per_block);
                let state = kept.as_mut().and_then(|all| all.split_off_mut(..tiles.len() * len));
                let epilogue =
                    |target: &mut Target<'a>| target.epilogue(tiling, head.kv_head, tiles.clone());
                let epilogues = last.then(|| self.targets.as_mut().map(epilogue));
                let keys = Interval::new(0, head.head_rows.rows.len());
                let pairs = tiling.pairs(tiles.clone(), head.head_rows.ranges, keys);
                if fresh || last || pairs > 0 {
                    q_blocks.push((
                        pairs,
                        QBlock { head, blocking, tiles, fresh, state, goal: self.goal, epilogues },
                    ));
                }
            }
        }
        if workers.threads() > 1 {
            // The largest tasks start first, so that the threads finish at about the same time.
            q_blocks.sort_by_key(|&(pairs, _)| Reverse(pairs));
        }
        workers.run(q_blocks, |(pairs, task), scratch| {
            params.arithmetic.run(WithScratch { task, scratch })?;
            monitor(pairs)
        })
    }
}

impl Kernel<[u8]> for ForwardKernel<'_> {
    fn name(&self) -> &'static str {
        self.params.arithmetic.name()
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
        if let Some(isa) = self.decodes {
            let (kv_heads, fresh) =
                (progress.kv_heads.clone(), std::mem::take(&mut progress.fresh));
            return decode::update(
                isa,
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
        // Only the sweep over a last block writes the results. There has been none, so sweep over
        // an empty block.
        let (params, arrays) = (&*params, Kv { k: HeadArray::EMPTY, v: HeadArray::EMPTY });
        let head_rows = &HeadRows {
            rows: 0..0,
            starts: Kv::default(),
            ranges: &RangeTable::default(),
            positions: &[],
        };
        let heads = progress.kv_heads.clone().map(|kv_head| HeadBlock {
            params,
            kv_head,
            head_rows,
            arrays,
        });
        progress.sweep(params, heads, true, &|_| Ok(()))
    }
}
