//! A tile: as many queries as there are lanes, and the keys that they see.
//!
//! The queries of a K/V head are numbered row by row, and within a row by query head. So the query
//! heads that share a key read it once, and a tile spans as few rows as it can, which keeps its
//! visible keys close together.

use std::{hint::select_unpredictable, ops::Range};

use super::{
    floats::FloatView,
    isa::{MAX_WIDTH, VECTORS, width},
    simd::{Simd, Vector},
    transpose::transpose,
};
use crate::spec::{Dimensions, Interval, Packed};

/// How the queries of each K/V head fall into tiles.
#[derive(Clone, Copy)]
pub(super) struct QueryTiles {
    /// K/V heads per batch entry.
    kv_heads: usize,
    /// Query heads per K/V head.
    pub(super) heads_per_kv: usize,
    /// Queries per head.
    pub(super) rows: usize,
    /// Lanes per tile.
    pub(super) width: usize,
}

/// Room for a tile's part of an array, in both orientations.
pub(super) struct TileBuffers<'a> {
    /// As `[lane][column]`. It may be longer than the tile needs.
    pub(super) rows: &'a mut [f32],
    /// As `[column][lane]`.
    pub(super) lanes: &'a mut [f32],
}

impl QueryTiles {
    pub(super) fn new(dims: &Dimensions, width: usize) -> Self {
        Self {
            kv_heads: dims.kv_heads,
            heads_per_kv: dims.heads_per_kv(),
            rows: dims.queries,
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
        std::iter::successors(Some((first % heads_per_kv, first / heads_per_kv)), next).take(count)
    }

    /// The number of visible query-key pairs between `tiles` and `keys`.
    pub(super) fn pairs(
        &self,
        tiles: Range<usize>,
        ranges: &[Interval<Packed>],
        keys: Interval<Packed>,
    ) -> u64 {
        if keys.is_empty() {
            return 0;
        }
        let (heads_per_kv, all) = (self.heads_per_kv, self.heads_per_kv * self.rows);
        let [start, end] = [tiles.start, tiles.end].map(|tile| (tile * self.width).min(all));
        let seen = |range: &Interval<Packed>| range.intersect(keys).len() as u64;
        // `tiles` may start and end in the middle of a row. So count whole rows, take off the first
        // row's lanes before `start`, and add the last row's lanes before `end`.
        let part = |lane: usize| {
            ranges.get(lane / heads_per_kv).map_or(0, seen) * (lane % heads_per_kv) as u64
        };
        let whole: u64 = ranges[start / heads_per_kv..end / heads_per_kv].iter().map(seen).sum();
        whole * heads_per_kv as u64 + part(end) - part(start)
    }

    /// The batch entry, head and row of each query in a tile of a K/V head, which is numbered
    /// through the whole batch.
    #[inline(always)]
    pub(super) fn queries(&self, kv_head: usize, tile: usize) -> impl Iterator<Item = [usize; 3]> {
        let (entry, first) = (kv_head / self.kv_heads, kv_head % self.kv_heads * self.heads_per_kv);
        self.lanes(tile..tile + 1).map(move |(head, row)| [entry, first + head, row])
    }

    /// Fills both buffers with a tile's rows of `array`, each times its lane's `factor`. A lane
    /// with no factor gets zeros, even if its row holds a NaN.
    #[inline(always)]
    pub(super) fn load<S: Simd>(
        &self,
        simd: S,
        array: FloatView,
        kv_head: usize,
        tile: usize,
        factor: impl Fn(usize) -> Option<f32>,
        TileBuffers { rows, lanes }: TileBuffers,
    ) {
        let (columns, rows) = (lanes.len() / width::<S>(), &mut rows[..lanes.len()]);
        let mut sources = self.queries(kv_head, tile);
        for (lane, out) in rows.chunks_exact_mut(columns).enumerate() {
            match sources.next().zip(factor(lane)) {
                Some((row, factor)) => array.scale(simd, row, factor, out),
                None => out.fill(0.0),
            }
        }
        transpose(simd, rows, width::<S>(), columns, lanes);
    }
}

/// The keys that each lane of a tile sees.
#[derive(Clone, Copy)]
pub(super) struct TileRanges {
    starts: [i32; MAX_WIDTH],
    ends: [i32; MAX_WIDTH],
    /// The shortest interval that holds every key that some lane sees.
    pub(super) any: Interval<Packed>,
    /// The keys that every lane sees, which need no mask.
    all: Interval<Packed>,
}

impl TileRanges {
    pub(super) fn empty() -> Self {
        let (none, empty) = ([0; MAX_WIDTH], Interval::default());
        Self { starts: none, ends: none, any: empty, all: empty }
    }

    /// Finds which of `keys` each lane sees. Lanes past the last query do not count.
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

    /// About how many rows of scores `tiles` will compute for `keys`, which paces the prefetcher.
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
