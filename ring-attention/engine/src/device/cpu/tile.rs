//! A tile: as many queries as there are lanes, and the keys that they see.
//!
//! The queries of a unit are numbered row by row, and within a row head by head. So the heads that
//! share a key read it once, and a tile spans as few rows as it can.

use std::{hint::select_unpredictable, ops::Range};

use super::{
    floats::FloatView,
    isa::{MAX_WIDTH, VECTORS, width},
    simd::{Simd, Vector},
    transpose::transpose,
};
use crate::spec::{Dimensions, Interval, Packed};

/// How the queries of each unit fall into tiles.
#[derive(Clone, Copy)]
pub(super) struct QueryTiles {
    /// K/V heads per batch entry.
    kv_heads: usize,
    /// Query heads per K/V head.
    pub(super) group: usize,
    /// Queries per head.
    pub(super) rows: usize,
    /// Lanes per tile.
    pub(super) width: usize,
}

impl QueryTiles {
    pub(super) fn new(dims: &Dimensions, width: usize) -> Self {
        Self { kv_heads: dims.kv_heads, group: dims.heads_per_kv(), rows: dims.queries, width }
    }

    pub(super) fn tiles(&self) -> usize {
        (self.group * self.rows).div_ceil(self.width)
    }

    /// The queries in `tiles`.
    #[inline(always)]
    pub(super) fn count(&self, tiles: Range<usize>) -> usize {
        (tiles.end * self.width)
            .min(self.group * self.rows)
            .saturating_sub(tiles.start * self.width)
    }

    /// The head within the unit, and the row, of each lane of `tiles` that holds a query.
    #[inline(always)]
    pub(super) fn lanes(&self, tiles: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let (group, first) = (self.group, tiles.start * self.width);
        let count = self.count(tiles);
        let next = move |&(head, row): &(usize, usize)| {
            Some(if head + 1 < group { (head + 1, row) } else { (0, row + 1) })
        };
        std::iter::successors(Some((first % group, first / group)), next).take(count)
    }

    /// The visible pairs of `tiles` among `keys`.
    pub(super) fn pairs(
        &self,
        tiles: Range<usize>,
        ranges: &[Interval<Packed>],
        keys: Interval<Packed>,
    ) -> u64 {
        if keys.is_empty() {
            return 0;
        }
        let (group, all) = (self.group, self.group * self.rows);
        let [start, end] = [tiles.start, tiles.end].map(|tile| (tile * self.width).min(all));
        let seen = |range: &Interval<Packed>| range.intersect(keys).len() as u64;
        // The lanes of whole rows, less those of the first that come before, plus the last few.
        let part = |lane: usize| ranges.get(lane / group).map_or(0, seen) * (lane % group) as u64;
        let whole: u64 = ranges[start / group..end / group].iter().map(seen).sum();
        whole * group as u64 + part(end) - part(start)
    }

    /// The batch entry, head and row of each query in a tile of a K/V head, which is numbered through
    /// the whole batch.
    #[inline(always)]
    pub(super) fn queries(&self, kv_head: usize, tile: usize) -> impl Iterator<Item = [usize; 3]> {
        let (entry, first) = (kv_head / self.kv_heads, kv_head % self.kv_heads * self.group);
        self.lanes(tile..tile + 1).map(move |(head, row)| [entry, first + head, row])
    }

    /// Fills `rows[lane][column]` and `lanes[column][lane]` with a tile's rows of an array, each times
    /// its lane's `factor`. A lane that has none gets zeros, whatever its row holds.
    #[inline(always)]
    pub(super) fn load<S: Simd>(
        &self,
        simd: S,
        array: FloatView,
        (unit, tile): (usize, usize),
        factor: impl Fn(usize) -> Option<f32>,
        [rows, lanes]: [&mut [f32]; 2],
    ) {
        let (columns, rows) = (lanes.len() / width::<S>(), &mut rows[..lanes.len()]);
        let mut sources = self.queries(unit, tile);
        for (lane, out) in rows.chunks_exact_mut(columns).enumerate() {
            match sources.next().zip(factor(lane)) {
                Some((row, factor)) => array.scale(simd, row, factor, out),
                None => out.fill(0.0),
            }
        }
        transpose(simd, rows, [width::<S>(), columns], lanes);
    }
}

/// The keys that each lane of a tile sees.
#[derive(Clone, Copy)]
pub(super) struct TileRanges {
    starts: [i32; MAX_WIDTH],
    ends: [i32; MAX_WIDTH],
    /// Spans all that any lane sees.
    pub(super) any: Interval<Packed>,
    /// What every lane sees: these keys need no mask.
    all: Interval<Packed>,
}

impl TileRanges {
    pub(super) fn empty() -> Self {
        let (none, empty) = ([0; MAX_WIDTH], Interval::default());
        Self { starts: none, ends: none, any: empty, all: empty }
    }

    /// What a tile sees among `keys`. Lanes past the last query do not count.
    #[inline(always)]
    pub(super) fn new(
        tiling: &QueryTiles,
        tile: usize,
        ranges: &[Interval<Packed>],
        keys: Interval<Packed>,
    ) -> Self {
        let mut seen = Self::empty();
        if keys.is_empty() {
            return seen;
        }
        for (lane, (_, row)) in tiling.lanes(tile..tile + 1).enumerate() {
            let range = ranges[row].intersect(keys);
            (seen.starts[lane], seen.ends[lane]) = (range.start() as i32, range.end() as i32);
            seen.any = seen.any.hull(range);
            seen.all = if lane == 0 { range } else { seen.all.intersect(range) };
        }
        seen
    }

    #[inline(always)]
    pub(super) fn sees_any(&self, lane: usize) -> bool {
        self.ends[lane] > 0
    }

    /// The part of `keys` that the tile must work on. It is empty if no lane sees any of them.
    #[inline(always)]
    pub(super) fn within(&self, keys: Interval<Packed>) -> Interval<Packed> {
        if !self.all.is_empty() {
            return keys.intersect(self.any);
        }
        let lane = |(&start, &end): (&i32, &i32)| Interval::new(start as usize, end as usize);
        let seen = self.starts.iter().zip(&self.ends).map(lane);
        seen.fold(Interval::default(), |hull, seen| hull.hull(seen.intersect(keys)))
    }

    /// About how many rows of scores some tiles have among `keys`.
    #[inline(always)]
    pub(super) fn rows(tiles: &[Self], keys: Interval<Packed>) -> usize {
        tiles.iter().map(|ranges| keys.intersect(ranges.any).len()).sum()
    }

    /// The keys at either end of `keys` that some lane does not see, counted from its start.
    #[inline(always)]
    pub(super) fn edges(&self, keys: Interval<Packed>) -> [Range<usize>; 2] {
        match keys.intersect(self.all) {
            inner if inner.is_empty() => [0..keys.len(), 0..0],
            inner => [0..inner.start() - keys.start(), inner.end() - keys.start()..keys.len()],
        }
    }

    /// Sets `row[lane]` to `value` wherever the lane does not see `key`.
    #[inline(always)]
    pub(super) fn hide_key<S: Simd>(&self, simd: S, key: usize, row: &mut [f32], value: f32) {
        let key = key as i32;
        for first in (0..VECTORS).map(|i| i * S::LEN) {
            let (starts, ends) = (&self.starts[first..], &self.ends[first..]);
            let row = &mut row[first..first + S::LEN];
            let kept = S::Vector::from_fn(
                simd,
                #[inline(always)]
                |i| select_unpredictable((starts[i] <= key) & (key < ends[i]), row[i], value),
            );
            kept.store_slice(row);
        }
    }
}
