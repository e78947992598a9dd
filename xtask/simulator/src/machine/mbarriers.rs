//! Barriers in shared memory, which count arrivals and the bytes of bulk copies.

use super::{
    ALL, Context,
    block::Block,
    clock::{Access, Agent, Clock},
};
use crate::Result;

/// Counts of arrivals and of bytes lie below this.
const LIMIT: i64 = 1 << 20;

pub(super) struct Mbarrier {
    address: usize,
    agent: Agent,
    count: i64,
    /// The arrivals that this phase still needs.
    pending: i64,
    /// The bytes that were announced, less those that have landed.
    bytes: i64,
    phase: u32,
    /// Unlike the phase, it goes on counting when the barrier is initialised again.
    time: u32,
    /// The time at which a copy last landed.
    last_landing: u32,
    /// Of all arrivals so far.
    arrivals: Clock,
    /// Of those up to the end of the last phase.
    released: Clock,
}

impl Mbarrier {
    /// What the copies that land in this phase write with.
    pub(super) fn access<'a>(&self, clock: &'a Clock) -> Access<'a> {
        Access { agent: self.agent, time: self.time, clock, lanes: ALL }
    }

    fn add(&mut self, arrivals: i64, bytes: i64) -> Result<()> {
        (self.pending, self.bytes) = (self.pending - arrivals, self.bytes + bytes);
        ensure!(self.pending >= 0, "more arrivals than the {} of an mbarrier's phase", self.count);
        ensure!(self.bytes.abs() < LIMIT, "an mbarrier counts {} bytes", self.bytes);
        if self.pending == 0 && self.bytes == 0 {
            self.arrivals.learn(self.agent, self.time);
            self.released.clone_from(&self.arrivals);
            (self.pending, self.phase, self.time) = (self.count, self.phase + 1, self.time + 1);
        }
        Ok(())
    }
}

impl Block {
    pub(super) fn count_landed(&mut self, mbarrier: usize, bytes: usize) -> Result<()> {
        let mbarrier = &mut self.mbarriers[mbarrier];
        (self.changes, mbarrier.last_landing) = (self.changes + 1, mbarrier.time);
        mbarrier.add(0, -(bytes as i64))
    }

    /// Whether some warp has waited for each bulk load.
    pub(super) fn has_awaited_loads(&self) -> bool {
        let is_awaited = |mbarrier: &Mbarrier| {
            self.clocks.iter().any(|clock| mbarrier.last_landing <= clock.time(mbarrier.agent))
        };
        self.loads.is_empty() && self.mbarriers.iter().all(is_awaited)
    }

    /// What each mbarrier still waits for.
    pub(super) fn describe_mbarriers(&self) -> impl Iterator<Item = String> {
        self.mbarriers.iter().map(|Mbarrier { address, phase, pending, count, bytes, .. }| {
            format!("mbarrier {address}: phase {phase} lacks {pending} of {count} arrivals and {bytes} bytes")
        })
    }
}

impl Context<'_> {
    pub(crate) fn initialise_mbarrier(&mut self, address: usize, count: u32) -> Result<()> {
        let (count, block) = (i64::from(count), &mut *self.block);
        ensure!((1..LIMIT).contains(&count), "an mbarrier for {count} arrivals");
        // As a write, this races with a use that no barrier puts after it.
        block.shared.write(address, &[0; 8], block.clocks[self.warp.index].now(self.warp.index))?;
        if let Some(old) = block.mbarriers.iter_mut().find(|old| old.address == address) {
            (old.count, old.pending, old.bytes, old.phase) = (count, count, 0, 0);
            return Ok(());
        }
        let agent =
            Agent::mbarrier(block.mbarriers.len()).ok_or("so many mbarriers are not simulated")?;
        let (arrivals, released) = (Clock::START, Clock::START);
        let (pending, bytes, phase, time) = (count, 0, 0, 1);
        block.mbarriers.push(Mbarrier {
            address,
            agent,
            count,
            pending,
            bytes,
            phase,
            time,
            last_landing: 0,
            arrivals,
            released,
        });
        Ok(())
    }

    /// The number of the mbarrier at this address.
    pub(crate) fn mbarrier(&mut self, address: usize) -> Result<usize> {
        let block = &mut *self.block;
        let access = block.clocks[self.warp.index].now(self.warp.index);
        let is_intact = block.shared.read(address, 8, access)? == [0; 8];
        let found = block.mbarriers.iter().position(|known| known.address == address);
        found
            .filter(|_| is_intact)
            .ok_or_else(|| format!("no mbarrier is initialised at {address}"))
    }

    /// Announces bytes and then arrives, either of which may be by none. Gives the phase before that.
    pub(crate) fn arrive(&mut self, address: usize, arrivals: u32, bytes: u32) -> Result<u32> {
        let (number, warp) = (self.mbarrier(address)?, self.warp.index);
        let (mbarrier, clock) = (&mut self.block.mbarriers[number], &mut self.block.clocks[warp]);
        let phase = mbarrier.phase;
        mbarrier.arrivals.join(clock);
        clock.tick(Agent::warp(warp));
        mbarrier.add(arrivals.into(), bytes.into())?;
        self.block.changes += 1;
        self.grid.progress += 1;
        Ok(phase)
    }

    /// Whether the phase of this parity is over.
    pub(crate) fn test_phase(&mut self, address: usize, parity: u32) -> Result<bool> {
        let number = self.mbarrier(address)?;
        let mbarrier = &self.block.mbarriers[number];
        let is_over = mbarrier.phase % 2 != parity % 2;
        if is_over {
            self.block.clocks[self.warp.index].join(&mbarrier.released);
        }
        Ok(is_over)
    }
}
