//! Where a layer's keys and values lie.
//!
//! Position p of every batch entry is on rank p mod n, as its row p / n. So shards are even at every
//! length, and nothing needs to be recorded but the lengths. The rows lie in pages, each an array
//! `[batch, K/V heads, rows, head size]`, which never move: the cache grows by a new page, and forgets
//! by dropping one.

use std::{any::Any, collections::BTreeMap, ops::Range, sync::Arc};

use super::CacheConfig;
use crate::{
    Result,
    executor::{Depot, Spans, Stack},
    kernel::{Rows, Storage},
};

/// The most rows in a page, as a multiple of those in the first.
const GROWTH: usize = 16;

/// Pages double in size up to a bound, so that a short cache is small and a long one has few.
#[derive(Clone, Copy)]
pub(super) struct Paging {
    first: usize,
    most: usize,
}

impl Paging {
    /// Under a window, pages stay small enough that little is kept beyond it.
    pub(super) fn new(config: &CacheConfig, ranks: usize) -> Self {
        let first = config.first_page;
        let wanted = config.window.map_or(usize::MAX, |window| window / ranks / 4);
        let most = wanted.clamp(first.div_ceil(8), first * GROWTH).next_power_of_two();
        Self { first: first.min(most), most }
    }

    /// The rows of each page that has any of `rows`.
    pub(super) fn covering(self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let page = move |row: usize| {
            let size = (1 << row.max(1).ilog2()).clamp(self.first, self.most);
            row / size * size..(row / size + 1) * size
        };
        let first = (!rows.is_empty()).then(|| page(rows.start));
        std::iter::successors(first, move |before| {
            (before.end < rows.end).then(|| page(before.end))
        })
    }
}

/// A layer's keys, or its values: each page, by its first row.
pub(super) struct Shelf<M> {
    pub(super) stack: Stack,
    paging: Paging,
    pub(super) pages: BTreeMap<usize, Arc<M>>,
}

/// A layer's two shelves, on whichever device.
pub(super) trait Shelves: Any + Send {
    fn stacks(&self) -> [Stack; 2];

    fn bytes(&self) -> usize;

    /// Drops all but the `wanted` pages, which rise.
    fn keep(&mut self, wanted: &[Range<usize>]);
}

impl<M: Storage> Shelves for [Shelf<M>; 2] {
    fn stacks(&self) -> [Stack; 2] {
        self.each_ref().map(|shelf| shelf.stack)
    }

    fn bytes(&self) -> usize {
        self.iter().flat_map(|shelf| shelf.pages.values()).map(|page| page.size()).sum()
    }

    fn keep(&mut self, wanted: &[Range<usize>]) {
        for Shelf { pages, .. } in self {
            pages.retain(|first, _| wanted.binary_search_by_key(first, |page| page.start).is_ok());
        }
    }
}

impl<M: Storage> Shelf<M> {
    pub(super) fn new(stack: Stack, paging: Paging) -> Self {
        Self { stack, paging, pages: BTreeMap::new() }
    }

    pub(super) fn page(&mut self, rows: &Range<usize>, depot: &dyn Depot<M>) -> Result<Rows<M>> {
        Ok(Rows { memory: self.entry(rows, depot)?.clone(), offset: 0 })
    }

    fn entry(&mut self, rows: &Range<usize>, depot: &dyn Depot<M>) -> Result<&mut Arc<M>> {
        use std::collections::btree_map::Entry;
        Ok(match self.pages.entry(rows.start) {
            Entry::Occupied(page) => page.into_mut(),
            Entry::Vacant(room) => {
                room.insert(Arc::new(depot.allocate(self.stack.bytes(rows.len()))?))
            }
        })
    }

    /// Fills `rows` of an entry from an array `[K/V heads, length, head size]` at `offset` in `source`.
    pub(super) fn write(
        &mut self,
        (entry, rows): (usize, Range<usize>),
        (source, depot): (&M, &dyn Depot<M>),
        (offset, length): (usize, usize),
    ) -> Result<()> {
        let Stack { heads, format, .. } = self.stack;
        for page in self.paging.covering(rows.clone()) {
            let part = rows.start.max(page.start)..rows.end.min(page.end);
            let spans = |offset: usize, length: usize, first: usize| -> Spans {
                let at =
                    |head: usize, row: usize| offset + format.bytes(head * length + row - first);
                (0..heads).map(|head| at(head, part.start)..at(head, part.end)).collect()
            };
            let to = spans(format.bytes(entry * heads * page.len()), page.len(), page.start);
            let memory = self.entry(&page, depot)?;
            // Only if a transport is slow to let go of a page that it has sent.
            if Arc::get_mut(memory).is_none() {
                let (mut copy, all) = (depot.allocate(memory.size())?, Spans::first(memory.size()));
                copy.copy(&all, memory, &all);
                *memory = Arc::new(copy);
            }
            if let Some(memory) = Arc::get_mut(memory) {
                memory.copy(&to, source, &spans(offset, length, rows.start));
            }
        }
        Ok(())
    }
}
