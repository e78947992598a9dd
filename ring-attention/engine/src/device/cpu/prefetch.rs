//! Prefetchers, which ask for memory a little at a time while a product runs. They do nothing
//! except on x86-64.

use super::simd::Simd;
use crate::spec::Kv;

/// Bytes in a cache line.
const LINE: usize = 64;

/// Rows in memory. The addresses are only hints, and may lie past the end of an array.
#[derive(Clone, Copy)]
pub(super) struct Region {
    pub(super) start: *const u8,
    pub(super) rows: usize,
    pub(super) row_bytes: usize,
    /// The bytes from one row to the next.
    pub(super) stride: usize,
}

impl Region {
    #[inline(always)]
    pub(super) fn of(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr(), rows: 1, row_bytes: bytes.len(), stride: bytes.len() }
    }

    #[inline(always)]
    fn is_contiguous(&self) -> bool {
        self.stride == self.row_bytes
    }

    #[inline(always)]
    fn bytes(&self) -> usize {
        self.rows * self.row_bytes
    }

    /// The cache lines that a row touches.
    #[inline(always)]
    fn row_lines(&self) -> usize {
        (self.start.addr() % LINE + self.row_bytes).div_ceil(LINE)
    }
}

/// Walks over two regions in step, and jumps over the gap after each row. They share one count of
/// lines, because the products have few registers to spare.
#[derive(Clone, Copy)]
struct Walk {
    next: [*const u8; 2],
    /// The bytes from where a row's lines end to the start of the next row.
    gaps: [usize; 2],
    /// The hops in a row, and those that are left of this one.
    row_lines: usize,
    left: usize,
}

impl Walk {
    const ENDLESS: usize = usize::MAX;

    /// Regions with no gaps are walked as one endless row.
    #[inline(always)]
    fn new(both @ Kv { k, v }: Kv<Region>) -> Self {
        let contiguous = k.is_contiguous() && v.is_contiguous();
        let row_lines = if contiguous { Self::ENDLESS } else { k.row_lines().max(v.row_lines()) };
        Self::over_rows(both, row_lines)
    }

    #[inline(always)]
    fn over_rows(Kv { k, v }: Kv<Region>, row_lines: usize) -> Self {
        let gap = |region: Region| region.stride.wrapping_sub(row_lines.wrapping_mul(LINE));
        Self { next: [k.start, v.start], gaps: [gap(k), gap(v)], row_lines, left: row_lines }
    }

    #[inline(always)]
    fn has_rows(&self) -> bool {
        self.row_lines != Self::ENDLESS
    }

    /// Within rows, the `hops` must add up to the lines of each.
    #[inline(always)]
    fn advance(&mut self, hops: [usize; 2]) {
        let moved =
            |[k, v]: [*const u8; 2], by: [usize; 2]| [k.wrapping_add(by[0]), v.wrapping_add(by[1])];
        (self.next, self.left) = (moved(self.next, hops), self.left - 1);
        if self.left == 0 {
            std::hint::cold_path();
            (self.next, self.left) = (moved(self.next, self.gaps), self.row_lines);
        }
    }
}

/// The decode kernel's prefetcher. It asks for the keys and values of two pages of the next key chunk,
/// little by little, while a product runs. More streams than those two are no faster.
#[derive(Clone, Copy)]
pub(super) struct StreamPrefetcher {
    walk: Walk,
    /// The bytes that the products read between two bursts of prefetches, and how many of them are
    /// left until the next burst.
    period: isize,
    left: isize,
}

/// The cache lines of each array in a burst.
const BURST: usize = 2;

impl StreamPrefetcher {
    /// Prepares to fetch both pages, while the calls of [`follow`](Self::follow) add up to `bytes`.
    #[inline(always)]
    pub(super) fn new(first: Kv<Region>, second: Kv<Region>, bytes: usize) -> Self {
        // A page whose rows have no gaps is walked as one row.
        let as_rows = |first: Region, second: Region| match first.is_contiguous() {
            true => {
                let stride = second.start.addr().wrapping_sub(first.start.addr());
                Region { rows: 2, row_bytes: first.bytes(), stride, ..first }
            }
            false => Region { rows: 2 * first.rows, ..first },
        };
        let both = Kv { k: as_rows(first.k, second.k), v: as_rows(first.v, second.v) };
        let lines = both.k.row_lines().max(both.v.row_lines()).next_multiple_of(BURST);
        let bursts = both.k.rows.max(both.v.rows) * lines / BURST;
        let mut walk = Walk::over_rows(both, lines);
        (walk.row_lines, walk.left) = (lines / BURST, lines / BURST);
        Self { walk, period: (bytes as u32 / bursts as u32).max(1) as isize, left: 0 }
    }

    /// Reports that a product has read `bytes` more, and prefetches enough to keep pace.
    #[inline(always)]
    pub(super) fn follow<S: Simd>(&mut self, simd: S, bytes: usize) {
        self.left -= bytes as isize;
        while self.left < 0 {
            self.left += self.period;
            for line in 0..BURST {
                prefetch(simd, self.walk.next[0].wrapping_add(line * LINE).cast());
                prefetch(simd, self.walk.next[1].wrapping_add(line * LINE).cast());
            }
            self.walk.advance([BURST * LINE; 2]);
        }
    }
}

/// Asks for memory that a Q block needs next, a little at each iteration of a product's loop.
#[derive(Clone, Copy)]
pub(super) struct BlockPrefetcher {
    walk: Walk,
    hops: [usize; 2],
    /// The cache lines to fetch from each region in one iteration.
    lines: usize,
}

impl BlockPrefetcher {
    /// Spreads the fetching of both regions over `iterations`. Any further iterations fetch past
    /// their ends, which is harmless.
    #[inline(always)]
    pub(super) fn new(regions: Kv<Region>, iterations: usize) -> Self {
        let (walk, both) = (Walk::new(regions), [regions.k, regions.v]);
        let all_lines = match walk.has_rows() {
            true => regions.k.rows * walk.row_lines,
            false => regions.k.bytes().max(regions.v.bytes()).div_ceil(LINE),
        };
        let lines = all_lines.div_ceil(iterations.max(1)).min(16);
        let hop = |region: Region| match walk.has_rows() {
            true => LINE,
            false => region.bytes().div_ceil((lines * iterations).max(1)).min(LINE),
        };
        Self { walk, hops: both.map(hop), lines }
    }

    /// Fetches one iteration's share.
    #[inline(always)]
    pub(super) fn advance<S: Simd>(&mut self, simd: S) {
        for _ in 0..self.lines {
            self.walk.next.into_iter().for_each(|next| prefetch(simd, next.cast()));
            self.walk.advance(self.hops);
        }
    }
}

#[inline(always)]
fn prefetch<S: Simd>(_simd: S, _address: *const i8) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = fearless_simd::Simd::level(_simd.base()).as_avx2() {
        fearless_simd::kernel!(
            #[inline(always)]
            fn hint(avx2: Avx2, address: *const i8) {
                use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
                _mm_prefetch::<_MM_HINT_T0>(address);
            }
        );
        hint(avx2, _address);
    }
}
