//! A block's sixteen named barriers.

use super::{
    Context, LANES,
    block::Block,
    clock::{Agent, Clock},
    each,
};
use crate::Result;

pub(super) struct Barrier {
    /// A bit for each warp that has arrived and waits.
    waiting: u32,
    arrived: usize,
    /// In warps. With none, it takes all that have not ended.
    expected: Option<usize>,
    tally: Tally,
    clock: Clock,
}

/// Of the threads that came to a barrier.
#[derive(Clone, Copy)]
pub(crate) struct Tally {
    pub(crate) threads: u32,
    /// Those whose predicate held.
    pub(crate) ayes: u32,
}

impl Barrier {
    pub(super) const EMPTY: Self = Self {
        waiting: 0,
        arrived: 0,
        expected: None,
        tally: Tally { threads: 0, ayes: 0 },
        clock: Clock::START,
    };
}

impl Block {
    /// Lets the warps go on from each barrier that is complete.
    pub(super) fn open_barriers(&mut self) {
        for barrier in &mut self.barriers {
            if barrier.arrived > 0 && barrier.arrived >= barrier.expected.unwrap_or(self.live_warps)
            {
                for warp in each(barrier.waiting) {
                    self.clocks[warp].join(&barrier.clock);
                    self.released[warp] = Some(barrier.tally);
                }
                *barrier = Barrier::EMPTY;
            }
        }
    }
}

impl Context<'_> {
    /// Arrives, unless this warp has and is waiting. Gives the tally once it may go on.
    pub(crate) fn barrier(
        &mut self,
        number: u32,
        threads: Option<u32>,
        ayes: u32,
        waits: bool,
    ) -> Result<Option<Tally>> {
        let warp = self.warp.index;
        if !self.warp.is_at_barrier {
            let barrier = self.block.barriers.get_mut(number as usize);
            let barrier = barrier.ok_or_else(|| format!("there is no barrier {number}"))?;
            let is_whole = |threads: u32| threads > 0 && threads.is_multiple_of(LANES as u32);
            ensure!(threads.is_none_or(is_whole), "a barrier for {threads:?} threads");
            let expected = threads.map(|threads| threads as usize / LANES);
            let all = self.block.clocks.len();
            ensure!(
                barrier.arrived == 0 || barrier.expected.unwrap_or(all) == expected.unwrap_or(all),
                "warps disagree on the number of threads at barrier {number}"
            );
            (barrier.expected, barrier.arrived) = (expected, barrier.arrived + 1);
            barrier.waiting |= u32::from(waits) << warp;
            barrier.tally.threads += self.lanes.count_ones();
            barrier.tally.ayes += (ayes & self.lanes).count_ones();
            barrier.clock.join(&self.block.clocks[warp]);
            self.block.clocks[warp].tick(Agent::warp(warp));
            self.block.open_barriers();
            self.block.changes += 1;
        }
        let tally = self.block.released[warp].take();
        self.warp.is_at_barrier = waits && tally.is_none();
        Ok(tally)
    }

    pub(crate) fn synchronise_lanes(&mut self) {
        self.block.clocks[self.warp.index].tick(Agent::warp(self.warp.index));
    }

    pub(crate) fn fence_proxy(&mut self) {
        self.block.clocks[self.warp.index].fence(Agent::warp(self.warp.index));
    }

    /// Gives registers to the block's pool, or takes them. Says whether the pool had enough.
    pub(crate) fn set_registers(&mut self, count: u32, raises: bool) -> Result<bool> {
        let own = self.warp.register_count;
        let own = own.ok_or("`setmaxnreg` needs a bound on the kernel's threads or registers")?;
        let goes_its_way = if raises { count >= own } else { count <= own };
        ensure!(goes_its_way, "`setmaxnreg` goes the wrong way, from {own} registers");
        let Some(spare) = (self.block.spare_registers + own).checked_sub(count) else {
            return Ok(false);
        };
        (self.block.spare_registers, self.warp.register_count) = (spare, Some(count));
        self.block.changes += 1;
        Ok(true)
    }
}
