//! Layers that have the same window, and the page table that a sequence has for them.

use std::ops::Range;

use super::{
    config::Window,
    pool::{Pool, RowCopy},
};
use crate::spec::{PAGE_ROWS, PageTable};

#[derive(Clone, Copy, Debug)]
pub(super) struct Group {
    pub(super) window: Window,
    pub(super) rank: usize,
    pub(super) ranks: usize,
    /// What a page takes on each rank, in those of its layers that have had a call.
    pub(super) page_bytes: usize,
}

/// The pages of one sequence: those of its first tokens, and then those that the window has left.
#[derive(Clone, Debug, Default)]
pub(super) struct Pages {
    pub(super) numbers: Vec<u32>,
    /// How many are missing between the two.
    pub(super) dropped: usize,
    /// The keys before this position count as gone, but for the first tokens. Their pages may remain,
    /// but what users may do must not depend on the number of ranks.
    pub(super) kept: usize,
}

impl Group {
    /// The positions in a page.
    pub(super) fn page_tokens(&self) -> usize {
        PAGE_ROWS * self.ranks
    }

    /// The pages that have first tokens.
    pub(super) fn first_pages(&self) -> usize {
        self.window.first_tokens.div_ceil(self.page_tokens())
    }

    /// The positions that a query at `position` sees, if causality leaves it those before `end`.
    pub(super) fn seen(&self, position: usize, end: usize) -> [Range<usize>; 2] {
        let firsts = self.window.first_tokens.min(end);
        [0..firsts, position.saturating_sub(self.window.distance).clamp(firsts, end)..end]
    }

    /// Where a position lies among a sequence's `pages`, which must have it.
    pub(super) fn slot(&self, pages: &Pages, position: usize) -> usize {
        let is_first = position / self.page_tokens() < self.first_pages();
        position - if is_first { 0 } else { pages.dropped * self.page_tokens() }
    }

    /// The same for some neighbouring `positions`.
    pub(super) fn slots(&self, pages: &Pages, positions: Range<usize>) -> Range<usize> {
        let start = if positions.is_empty() { 0 } else { self.slot(pages, positions.start) };
        start..start + positions.len()
    }

    /// How many of the positions or slots before `end` this rank has.
    pub(super) fn rows_before(&self, end: usize) -> usize {
        end.saturating_sub(self.rank).div_ceil(self.ranks)
    }

    /// Where this rank's rows of some `positions` lie in the pool.
    pub(super) fn rows(
        &self,
        pages: &Pages,
        positions: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> {
        let slots = self.slots(pages, positions);
        PageTable(&pages.numbers).runs(self.rows_before(slots.start)..self.rows_before(slots.end))
    }

    /// Drops what no query from `position` on sees. The sequence may have fewer pages than that drops.
    pub(super) fn forget(&self, pages: &mut Pages, position: usize, pool: &mut Pool) {
        pages.kept = pages.kept.max(position.saturating_sub(self.window.distance));
        let dropped = (pages.kept / self.page_tokens()).saturating_sub(self.first_pages());
        let [start, end] = [0, dropped - pages.dropped]
            .map(|more| (self.first_pages() + more).min(pages.numbers.len()));
        pages.numbers.drain(start..end).for_each(|page| pool.release(page));
        pages.dropped = dropped;
    }

    /// Whether it has the keys that a query at `position` sees.
    pub(super) fn can_resume(&self, pages: &Pages, position: usize) -> bool {
        let [_, recent] = self.seen(position, position);
        position <= self.window.first_tokens || recent.start >= pages.kept
    }

    /// Takes or releases pages, so that they end with that of the position before `end`. Queries must
    /// be able to [resume](Self::can_resume) there.
    pub(super) fn resize(&self, pages: &mut Pages, end: usize, pool: &mut Pool) {
        if end <= self.window.first_tokens {
            (pages.dropped, pages.kept) = (0, 0);
        }
        let count = end.div_ceil(self.page_tokens()) - pages.dropped;
        pages.numbers.drain(count.min(pages.numbers.len())..).for_each(|page| pool.release(page));
        pages.numbers.resize_with(count, || pool.take());
    }

    /// Copy on write: gives the sequence pages of its own for the positions from `start` on.
    pub(super) fn unshare(&self, pages: &mut Pages, start: usize, pool: &mut Pool) {
        let slot = self.slot(pages, start);
        let mut rows = self.rows_before(slot % self.page_tokens());
        for page in pages.numbers.iter_mut().skip(slot / self.page_tokens()) {
            if pool.is_shared(*page) {
                let shared = std::mem::replace(page, pool.take());
                pool.release(shared);
                let [from, to] = [shared, *page].map(|page| page as usize * PAGE_ROWS);
                pool.copies.extend((rows > 0).then_some(RowCopy { from, to, rows }));
            }
            rows = 0;
        }
    }
}
