//! The page numbers of a group of layers, and the copies that keep their arrays in step with those.

use std::{cmp::Reverse, collections::BinaryHeap};

use crate::spec::PAGE_ROWS;

/// Some neighbouring rows, to be copied in every head.
#[derive(Clone, Copy, Debug)]
pub(super) struct RowCopy {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) rows: usize,
}

/// What each layer of a group must do to its arrays. All rows are read before any is written.
#[derive(Debug)]
pub(super) struct Moves {
    pub(super) resize: Option<Resize>,
    pub(super) copies: Vec<RowCopy>,
}

/// A move to a new array.
#[derive(Debug)]
pub(super) struct Resize {
    pub(super) pages: usize,
    /// The rows that go there, before any other copies.
    pub(super) carried: Vec<RowCopy>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pool {
    /// For each page, how many page tables have it.
    holders: Vec<usize>,
    /// The lowest is taken first, so that a prompt's pages are neighbours.
    free: BinaryHeap<Reverse<u32>>,
    /// The pages that each layer's arrays have room for.
    pub(super) capacity: usize,
    /// Those that the layers have not been told of.
    pub(super) copies: Vec<RowCopy>,
}

impl Pool {
    pub(super) fn used(&self) -> usize {
        self.holders.len() - self.free.len()
    }

    /// It is within the capacity if all that are in use fit in that.
    pub(super) fn take(&mut self) -> u32 {
        let page = self.free.pop().map_or(self.holders.len() as u32, |Reverse(page)| page);
        self.holders.resize(self.holders.len().max(page as usize + 1), 0);
        self.share(page);
        page
    }

    pub(super) fn share(&mut self, page: u32) {
        self.holders[page as usize] += 1;
    }

    pub(super) fn is_shared(&self, page: u32) -> bool {
        self.holders[page as usize] > 1
    }

    pub(super) fn release(&mut self, page: u32) {
        self.holders[page as usize] -= 1;
        if self.holders[page as usize] == 0 {
            self.free.push(Reverse(page));
        }
    }

    /// Changes the capacity, and numbers the pages anew in the order of the `tables`, which must be all
    /// that there are. So each sequence's pages become neighbours again.
    pub(super) fn resize<'a>(
        &mut self,
        capacity: usize,
        tables: impl Iterator<Item = &'a mut u32>,
    ) -> Resize {
        let old = std::mem::replace(self, Self { capacity, ..Self::default() });
        let (mut numbers, mut carried) = (vec![None; old.holders.len()], Vec::<RowCopy>::new());
        for page in tables {
            let from = *page as usize;
            if let Some(number) = numbers[from] {
                self.share(number);
                *page = number;
                continue;
            }
            *page = *numbers[from].insert(self.take());
            let (from, to) = (from * PAGE_ROWS, *page as usize * PAGE_ROWS);
            match carried.last_mut() {
                _ if from >= old.capacity * PAGE_ROWS => {}
                Some(run) if (run.from + run.rows, run.to + run.rows) == (from, to) => {
                    run.rows += PAGE_ROWS;
                }
                _ => carried.push(RowCopy { from, to, rows: PAGE_ROWS }),
            }
        }
        let renumbered = |copy: RowCopy| {
            let page = numbers[copy.to / PAGE_ROWS]? as usize;
            Some(RowCopy { to: page * PAGE_ROWS + copy.to % PAGE_ROWS, ..copy })
        };
        self.copies = old.copies.into_iter().filter_map(renumbered).collect();
        Resize { pages: capacity, carried }
    }
}
