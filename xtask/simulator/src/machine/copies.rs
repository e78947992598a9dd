//! Asynchronous copies in flight: those of `cp.async`, and bulk ones in both directions.

use std::mem;

use super::{
    Access, Agent, Context, LANES, Lanes, Manner, block::Block, each, global::Global, grid::Grid,
    shared::Shared, spaces::check_alignment,
};
use crate::Result;

/// Up to 16 bytes of a copy.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub(crate) shared: usize,
    pub(crate) global: u64,
    /// So many lie in global memory. A load fills the rest with zeros.
    pub(crate) valid: usize,
}

/// One lane's `cp.async`.
struct ThreadCopy {
    piece: Piece,
    size: usize,
    lane: usize,
    group: u32,
    is_copied: bool,
}

pub(super) struct BulkLoad {
    pieces: Vec<Piece>,
    mbarrier: usize,
}

/// Puts the second bytes into the first, or reduces them into it.
type Combine = Box<dyn Fn(&mut [u8], &[u8])>;

struct BulkStore {
    pieces: Vec<(Piece, [u8; 16])>,
    combine: Combine,
    group: u32,
}

/// A warp's own.
#[derive(Default)]
pub(super) struct Copies {
    threads: Vec<ThreadCopy>,
    /// How many groups each lane has committed.
    thread_groups: Lanes,
    stores: Vec<BulkStore>,
    bulk_groups: u32,
    /// The latest group that has a store.
    last_store: u32,
    /// The lanes that have issued bulk stores. Another lane's wait does nothing for them.
    storing_lanes: u32,
}

impl Piece {
    #[inline]
    fn load(&self, size: usize, shared: &mut Shared, global: &mut Global) -> Result<()> {
        let target = &mut shared.bytes[self.shared..][..size];
        match self.valid {
            16 => target[..16].copy_from_slice(global.bytes(self.global, 16, false)?),
            0 => target.fill(0),
            valid => {
                target.fill(0);
                target[..valid].copy_from_slice(global.bytes(self.global, valid, false)?);
            }
        }
        Ok(())
    }
}

impl BulkStore {
    fn land(&self, grid: &mut Grid) -> Result<()> {
        for (piece, data) in self.pieces.iter().filter(|(piece, _)| piece.valid > 0) {
            (self.combine)(
                grid.global.bytes(piece.global, piece.valid, true)?,
                &data[..piece.valid],
            );
        }
        grid.progress += 1;
        Ok(())
    }
}

impl Block {
    pub(super) fn land(&mut self, load: &BulkLoad, global: &mut Global) -> Result<()> {
        let access = self.mbarriers[load.mbarrier].access(&self.clocks[0]);
        for piece in &load.pieces {
            piece
                .load(16, &mut self.shared, global)
                .map_err(|error| format!("a bulk load: {error}"))?;
            self.shared.end(piece.shared, 16, access)?;
        }
        self.count_landed(load.mbarrier, 16 * load.pieces.len())
    }
}

impl Context<'_> {
    pub(crate) fn copy_async(&mut self, pieces: &[Piece; LANES], size: usize) -> Result<()> {
        let (is_copied, copies) = (self.grid.settings.is_early(), &mut self.warp.copies);
        let access = self.block.clocks[self.warp.index].now(self.warp.index);
        for lane in each(self.lanes) {
            let piece = pieces[lane];
            ensure!(piece.valid <= size, "a copy of {size} bytes reads {}", piece.valid);
            self.block.shared.begin(piece.shared, size, access)?;
            if piece.valid > 0 {
                check_alignment(piece.global, size)?;
                // A bad address or a race is reported here, whenever the bytes move.
                self.grid.global.read(piece.global, piece.valid, Manner::Plain, access)?;
            }
            if is_copied {
                piece.load(size, &mut self.block.shared, &mut self.grid.global)?;
            }
            let group = copies.thread_groups[lane] + 1;
            copies.threads.push(ThreadCopy { piece, size, lane, group, is_copied });
        }
        Ok(())
    }

    pub(crate) fn commit_copies(&mut self) {
        each(self.lanes).for_each(|lane| self.warp.copies.thread_groups[lane] += 1);
    }

    /// Ends all but the latest `open` groups of each lane.
    pub(crate) fn wait_for_copies(&mut self, open: u32) -> Result<()> {
        let Copies { threads, thread_groups, .. } = &mut self.warp.copies;
        let access = self.block.clocks[self.warp.index].now(self.warp.index);
        let is_due = |copy: &mut ThreadCopy| {
            self.lanes & 1 << copy.lane != 0 && copy.group + open <= thread_groups[copy.lane]
        };
        for ThreadCopy { piece, size, lane, is_copied, .. } in threads.extract_if(.., is_due) {
            if !is_copied {
                piece.load(size, &mut self.block.shared, &mut self.grid.global)?;
            }
            self.block.shared.end(piece.shared, size, Access { lanes: 1 << lane, ..access })?;
        }
        Ok(())
    }

    pub(crate) fn load_in_bulk(&mut self, pieces: Vec<Piece>, mbarrier: usize) -> Result<()> {
        let load = BulkLoad { pieces, mbarrier: self.mbarrier(mbarrier)? };
        let block = &mut *self.block;
        let access = block.mbarriers[load.mbarrier].access(&block.clocks[self.warp.index]);
        let own = block.clocks[self.warp.index].now(self.warp.index);
        for piece in &load.pieces {
            block.shared.begin(piece.shared, 16, access)?;
            if piece.valid > 0 {
                self.grid.global.read(piece.global, piece.valid, Manner::Plain, own)?;
            }
        }
        if self.grid.settings.is_early() {
            return block.land(&load, &mut self.grid.global);
        }
        block.loads.push(load);
        Ok(())
    }

    pub(crate) fn store_in_bulk(
        &mut self,
        lane: usize,
        pieces: &[Piece],
        manner: Manner,
        combine: Combine,
    ) -> Result<()> {
        let (copies, clock) = (&mut self.warp.copies, &self.block.clocks[self.warp.index]);
        let group = copies.bulk_groups + 1;
        (copies.last_store, copies.storing_lanes) = (group, copies.storing_lanes | 1 << lane);
        let access = Access {
            agent: Agent::stores(self.warp.index),
            time: group,
            ..clock.now(self.warp.index)
        };
        let mut store = BulkStore { pieces: Vec::with_capacity(pieces.len()), combine, group };
        let landing = Access { agent: Agent::landings(self.warp.index), ..access };
        for &piece in pieces {
            if piece.valid > 0 {
                self.grid.global.claim(piece.global, piece.valid, None, manner, landing)?;
            }
            store.pieces.push((
                piece,
                self.block.shared.read(piece.shared, 16, access)?.try_into().unwrap(),
            ));
        }
        if self.grid.settings.is_early() {
            return store.land(self.grid);
        }
        copies.stores.push(store);
        Ok(())
    }

    fn has_stores(&self) -> bool {
        self.lanes & self.warp.copies.storing_lanes != 0
    }

    pub(crate) fn commit_stores(&mut self) {
        self.warp.copies.bulk_groups += u32::from(self.has_stores());
    }

    /// All but the latest `open` groups are done reading, and done writing too if `landed`.
    pub(crate) fn wait_for_stores(&mut self, open: u32, landed: bool) -> Result<()> {
        if !self.has_stores() {
            return Ok(());
        }
        let (warp, done) = (self.warp.index, self.warp.copies.bulk_groups.saturating_sub(open));
        self.block.clocks[warp].learn(Agent::stores(warp), done);
        self.block.clocks[warp].learn(Agent::landings(warp), if landed { done } else { 0 });
        let mut due = self.warp.copies.stores.extract_if(.., |store| landed && store.group <= done);
        due.try_for_each(|store| store.land(self.grid))
    }

    /// At the end of the block, whose shared memory then goes to another.
    pub(super) fn finish_stores(&mut self) -> Result<()> {
        let (warp, copies) = (self.warp.index, mem::take(&mut self.warp.copies));
        ensure!(
            copies.last_store <= self.block.clocks[warp].time(Agent::stores(warp)),
            "the block ends before the wait for a bulk store of warp {warp}"
        );
        copies.stores.iter().try_for_each(|store| store.land(self.grid))
    }
}
