//! Where a layer's keys and values lie.
//!
//! Position p of every batch entry is on rank p mod n, as its row p / n. So shards are even at every
//! length, and nothing needs to be recorded but the lengths. The rows lie in pages, each an array
//! `[batch, K/V heads, rows, head size]`, which never move: the cache grows by a new page, and forgets
//! by dropping one.

use std::{
    any::Any,
    borrow::BorrowMut,
    collections::{BTreeMap, btree_map::Entry},
    ops::Range,
};

use comm_core::{Memory, segments};

use super::config::CacheConfig;
use crate::{
    device::{Combine, Device, Geometry, Strided, View},
    error::Result,
    spec::Kv,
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

/// A layer's keys, or its values.
pub(super) struct PagedArray<B> {
    /// The dtype and shape of a page, but for its rows.
    pub(super) like: Geometry,
    paging: Paging,
    /// Each by its first row.
    pub(super) pages: BTreeMap<usize, Strided<B>>,
}

pub(super) struct LayerPages<D: Device> {
    pub(super) device: D,
    pub(super) arrays: Kv<PagedArray<D::Buffer>>,
}

/// [`LayerPages`] on whichever device.
pub(super) trait AnyLayer: Any + Send {
    /// In words.
    fn device(&self) -> String;

    fn bytes(&self) -> usize;

    /// Drops all but the `wanted` pages, which rise.
    fn keep(&mut self, wanted: &[Range<usize>]);
}

impl<D: Device> AnyLayer for LayerPages<D> {
    fn device(&self) -> String {
        format!("{:?}", self.device)
    }

    fn bytes(&self) -> usize {
        let pages = self.arrays.as_ref().into_iter().flat_map(|array| array.pages.values());
        pages.map(|page| page.memory.size()).sum()
    }

    fn keep(&mut self, wanted: &[Range<usize>]) {
        for PagedArray { pages, .. } in self.arrays.as_mut() {
            pages.retain(|first, _| wanted.binary_search_by_key(first, |page| page.start).is_ok());
        }
    }
}

impl<B> PagedArray<B> {
    pub(super) fn new(like: Geometry, paging: Paging) -> Self {
        Self { like, paging, pages: BTreeMap::new() }
    }

    /// The page of these `rows`, which is made if it is not there.
    pub(super) fn page<D: Device<Buffer = B>>(
        &mut self,
        device: &D,
        rows: &Range<usize>,
    ) -> Result<&mut Strided<B>> {
        let [batch, heads, _, columns] = self.like.shape;
        Ok(match self.pages.entry(rows.start) {
            Entry::Occupied(page) => page.into_mut(),
            Entry::Vacant(room) => {
                room.insert(device.array(self.like.dtype, [batch, heads, rows.len(), columns])?)
            }
        })
    }

    /// Fills some `rows` of an `entry` from the first rows of the `source`'s entry `from`.
    pub(super) fn write<D: Device<Buffer = B>>(
        &mut self,
        device: &D,
        entry: usize,
        rows: Range<usize>,
        source: View<D::Memory>,
        from: usize,
    ) -> Result<()>
    where
        B: BorrowMut<D::Memory>,
    {
        let heads = self.like.shape[1];
        for span in self.paging.covering(rows.clone()) {
            let part = rows.start.max(span.start)..rows.end.min(span.end);
            let spans = |array: Geometry, entry: usize, first: usize| {
                let rows = part.start - first..part.end - first;
                (0..heads).flat_map(move |head| array.spans(entry * heads + head, rows.clone()))
            };
            let page = self.page(device, &span)?;
            let to = spans(page.geometry, entry, span.start);
            let segments = &mut segments(spans(source.geometry, from, rows.start), to);
            device.combine(Combine::Replace, page.memory.borrow_mut(), source.memory, segments)?;
        }
        Ok(())
    }
}
