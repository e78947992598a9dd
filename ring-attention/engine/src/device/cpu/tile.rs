//! A tile: as many queries as there are lanes.
//!
//! The queries of a K/V head are numbered row by row, and within a row by query head. So the query
//! heads that share a key read it once, and a tile spans as few rows as it can, which keeps its
//! visible keys close together.

use std::ops::Range;

use super::{
    floats::{FloatView, Floats},
    isa::MAX_WIDTH,
};
use crate::spec::{Dimensions, Interval, Packed, RangeTable};

/// How some neighbouring queries of each K/V head fall into tiles.
#[derive(Clone, Copy)]
pub(super) struct QueryTiles {
    /// K/V heads per batch entry.
    kv_heads: usize,
    /// Query heads per K/V head.
    pub(super) heads_per_kv: usize,
    /// The first row of a head that is in a tile, and how many are.
    pub(super) first: usize,
    pub(super) rows: usize,
    /// How many a head has in all.
    pub(super) all_rows: usize,
    /// Lanes per tile.
    pub(super) width: usize,
}

/// A tile's rows of an array, each with a factor.
pub(super) struct TileRows<'a> {
    pub(super) elements: Floats<'a>,
    pub(super) columns: usize,
    /// A lane with no row is loaded as zeros.
    pub(super) lanes: [Option<LaneRow>; MAX_WIDTH],
}

#[derive(Clone, Copy)]
pub(super) struct LaneRow {
    pub(super) start: usize,
    pub(super) factor: f32,
}

/// Room for a tile's part of an array, in both orientations.
pub(super) struct TileBuffers<'a> {
    /// With a row for each lane. It may be longer than the tile needs.
    pub(super) rows: &'a mut [f32],
    /// With the columns of a head running down the lanes.
    pub(super) lanes: &'a mut [f32],
}

impl TileBuffers<'_> {
    #[inline(always)]
    pub(super) fn reborrow(&mut self) -> TileBuffers<'_> {
        TileBuffers { rows: self.rows, lanes: self.lanes }
    }
}

impl QueryTiles {
    pub(super) fn new(dims: &Dimensions, rows: Range<usize>, width: usize) -> Self {
        Self {
            kv_heads: dims.kv_heads,
            heads_per_kv: dims.heads_per_kv(),
            first: rows.start,
            rows: rows.len(),
            all_rows: dims.queries,
            width,
        }
    }

    /// The number of tiles for each K/V head.
    pub(super) fn tiles(&self) -> usize {
        (self.heads_per_kv * self.rows).div_ceil(self.width)
    }

    /// The number of queries in `tiles`. Only a K/V head's last tile may have empty lanes.
    #[inline(always)]
    pub(super) fn count(&self, tiles: Range<usize>) -> usize {
        (tiles.end * self.width)
            .min(self.heads_per_kv * self.rows)
            .saturating_sub(tiles.start * self.width)
    }

    /// The row of each query in `tiles`, in lane order, as `(query head within the K/V head, row)`.
    #[inline(always)]
    pub(super) fn lanes(&self, tiles: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let (heads_per_kv, first) = (self.heads_per_kv, tiles.start * self.width);
        let count = self.count(tiles);
        let next = move |&(head, row): &(usize, usize)| {
            Some(if head + 1 < heads_per_kv { (head + 1, row) } else { (0, row + 1) })
        };
        let first = (first % heads_per_kv, self.first + first / heads_per_kv);
        std::iter::successors(Some(first), next).take(count)
    }

    /// The number of visible query-key pairs between `tiles` and `keys`.
    pub(super) fn pairs(
        &self,
        tiles: Range<usize>,
        ranges: &RangeTable<Packed>,
        keys: Interval<Packed>,
    ) -> u64 {
        if keys.is_empty() {
            return 0;
        }
        let (heads_per_kv, all) = (self.heads_per_kv, self.heads_per_kv * self.rows);
        let lane = |tile: usize| self.first * heads_per_kv + (tile * self.width).min(all);
        let (start, end) = (lane(tiles.start), lane(tiles.end));
        let seen = |row: usize| ranges.pairs(row..row + 1, keys);
        // `tiles` may start and end in the middle of a row. So count whole rows, take off the first
        // row's lanes before `start`, and add the last row's lanes before `end`.
        let part = |lane: usize| match lane % heads_per_kv {
            0 => 0,
            lanes => seen(lane / heads_per_kv) * lanes as u64,
        };
        let whole = ranges.pairs(start / heads_per_kv..end / heads_per_kv, keys);
        whole * heads_per_kv as u64 + part(end) - part(start)
    }

    /// The batch entry, head and row of each query in a tile of a K/V head, which is numbered
    /// through the whole batch.
    #[inline(always)]
    pub(super) fn queries(&self, kv_head: usize, tile: usize) -> impl Iterator<Item = [usize; 3]> {
        let (entry, first) = (kv_head / self.kv_heads, kv_head % self.kv_heads * self.heads_per_kv);
        self.lanes(tile..tile + 1).map(move |(head, row)| [entry, first + head, row])
    }

    /// A tile's rows of `array`. A lane with no `factor` gets none, so a NaN in it is never read.
    #[inline]
    pub(super) fn rows_of<'a>(
        &self,
        array: FloatView<'a>,
        kv_head: usize,
        tile: usize,
        factor: impl Fn(usize) -> Option<f32>,
    ) -> TileRows<'a> {
        let mut lanes = [None; MAX_WIDTH];
        for ((lane, row), query) in lanes.iter_mut().enumerate().zip(self.queries(kv_head, tile)) {
            *row =
                factor(lane).map(|factor| LaneRow { start: array.geometry.start(query), factor });
        }
        TileRows { elements: array.elements, columns: array.geometry.shape[3], lanes }
    }
}
