//! The keys that a tile works on, and the key chunks that a Q block takes them in.

use std::{hint::select_unpredictable, ops::Range};

use super::{
    isa::{MAX_WIDTH, VECTORS},
    simd::{Simd, Vector},
    tile::QueryTiles,
};
use crate::spec::{Interval, PAGE_ROWS, Packed, RangeTable, Runs, Union};

/// Up to so many keys that no lane sees are masked, because skipping them would cost more.
const MASKED_GAP: usize = 8;

/// The keys that each lane of a tile sees.
#[derive(Default)]
pub(super) struct TileRanges {
    /// The bounds of each lane's hull.
    starts: [i32; MAX_WIDTH],
    ends: [i32; MAX_WIDTH],
    /// The shortest interval that holds every key that some lane sees.
    pub(super) any: Interval<Packed>,
    /// The keys that lie in every lane's hull.
    all: Interval<Packed>,
    /// Whether some lane does not see all of its hull.
    pub(super) has_gaps: bool,
    /// The keys that the tile has yet to work on, with the next run last.
    runs: Runs<Packed>,
}

impl TileRanges {
    /// Finds which of `keys` each lane sees. Lanes past the last query do not count.
    #[inline(always)]
    pub(super) fn new(
        tiling: &QueryTiles,
        tile: usize,
        ranges: &RangeTable<Packed>,
        keys: Interval<Packed>,
    ) -> Self {
        let mut seen = Self::default();
        if keys.is_empty() {
            return seen;
        }
        for (lane, (_, row)) in tiling.lanes(tile..tile + 1).enumerate() {
            let own = ranges.get(row).within(keys);
            let range = own.hull;
            seen.has_gaps |= own.list().is_some();
            (seen.starts[lane], seen.ends[lane]) = (range.start() as i32, range.end() as i32);
            seen.any = seen.any.hull(range);
            seen.all = if lane == 0 { range } else { seen.all.intersect(range) };
        }
        if seen.has_gaps || seen.all.is_empty() {
            let mut union = Union::default();
            tiling
                .lanes(tile..tile + 1)
                .for_each(|(_, row)| union.add(ranges.get(row).within(keys)));
            seen.runs = union.into_runs(MASKED_GAP);
            seen.runs.reverse();
        } else {
            seen.runs.push(seen.any);
        }
        seen
    }

    #[inline(always)]
    pub(super) fn sees_any(&self, lane: usize) -> bool {
        self.ends[lane] > 0
    }

    /// The next keys of `chunk` that the tile must work on. It must be given each of its Q block's
    /// [`KeyChunks`] in turn, until it has no more pieces of that one.
    #[inline(always)]
    pub(super) fn next_piece(&mut self, chunk: Interval<Packed>) -> Option<Interval<Packed>> {
        take_up_to(&mut self.runs, chunk.end())
    }

    /// About how many rows of scores `tiles` will compute for `keys`, which paces the prefetcher.
    #[inline(always)]
    pub(super) fn rows(tiles: &[Self], keys: Interval<Packed>) -> usize {
        tiles.iter().filter_map(|tile| tile.runs.last()).map(|&run| keys.intersect(run).len()).sum()
    }

    /// The keys at either end of `keys` that lie outside some lane's hull, counted from its start.
    #[inline(always)]
    pub(super) fn edges(&self, keys: Interval<Packed>) -> [Range<usize>; 2] {
        match keys.intersect(self.all) {
            inner if inner.is_empty() => [0..keys.len(), 0..0],
            inner => [0..inner.start() - keys.start(), inner.end() - keys.start()..keys.len()],
        }
    }

    /// Sets `row[lane]` to `value` wherever `key` lies outside the lane's hull.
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

/// Where key chunks start.
#[derive(Clone, Copy)]
pub(super) enum Cuts {
    /// At multiples of their size. A tile's pieces then do not depend on the other tiles of its Q block.
    OnGrid,
    /// With each run of keys, which makes the fewest chunks.
    FromStart,
    /// With the page in which each run starts, so that chunks are whole pages.
    FromPage,
}

/// The keys that some tiles work on, in rising chunks.
pub(super) struct KeyChunks {
    /// What is left of them, with the next run last.
    runs: Runs<Packed>,
    size: usize,
    cuts: Cuts,
}

impl KeyChunks {
    #[inline(always)]
    pub(super) fn new(tiles: &[TileRanges], size: usize, cuts: Cuts) -> Self {
        let mut union = Union::default();
        tiles.iter().flat_map(|tile| tile.runs.iter().rev()).for_each(|&run| union.add_range(run));
        let mut runs = union.into_runs(0);
        runs.reverse();
        Self { runs, size, cuts }
    }

    /// The next chunk, which is empty if there is none.
    #[inline(always)]
    pub(super) fn peek(&self) -> Interval<Packed> {
        let run = self.runs.last().copied().unwrap_or_default();
        let start = match self.cuts {
            Cuts::OnGrid => run.start() / self.size * self.size,
            Cuts::FromStart => run.start(),
            Cuts::FromPage => run.start() / PAGE_ROWS * PAGE_ROWS,
        };
        Interval::new(start, start + self.size).intersect(run)
    }
}

impl Iterator for KeyChunks {
    type Item = Interval<Packed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Interval<Packed>> {
        let end = self.peek().end();
        take_up_to(&mut self.runs, end)
    }
}

/// Takes the part of the last of the `runs` that lies before `end`.
#[inline(always)]
fn take_up_to(runs: &mut Runs<Packed>, end: usize) -> Option<Interval<Packed>> {
    let run = runs.last_mut().filter(|run| run.start() < end)?;
    if run.end() <= end {
        return runs.pop();
    }
    let taken = Interval::new(run.start(), end);
    *run = Interval::new(end, run.end());
    Some(taken)
}
