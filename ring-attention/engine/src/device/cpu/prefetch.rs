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

    /// The cache lines that all the rows touch.
    #[inline(always)]
    fn lines(&self) -> usize {
        if self.is_contiguous() {
            self.bytes().div_ceil(LINE)
        } else {
            self.rows * self.row_lines()
        }
    }
}

/// Walks over a region a hop at a time, and jumps over the gap after each row.
#[derive(Clone, Copy)]
struct Walk {
    next: *const u8,
    hop: usize,
    /// The hops in a row, and those that are left of this one.
    per_row: usize,
    left: usize,
    /// From where a row's hops end to the start of the next row.
    gap: isize,
}

impl Walk {
    /// A region with no gaps is walked as one endless row, in hops of `hop` bytes.
    #[inline(always)]
    fn new(region: Region, hop: usize) -> Self {
        let (hop, per_row, gap) = match (region.is_contiguous(), region.row_lines()) {
            (true, _) => (hop, usize::MAX, 0),
            (false, lines) => (LINE, lines, region.stride as isize - (lines * LINE) as isize),
        };
        Self { next: region.start, hop, per_row, left: per_row, gap }
    }

    #[inline(always)]
    fn advance(&mut self) {
        (self.next, self.left) = (self.next.wrapping_add(self.hop), self.left - 1);
        if self.left == 0 {
            (self.next, self.left) = (self.next.wrapping_offset(self.gap), self.per_row);
        }
    }
}

/// How many parts of an array are fetched side by side. A core gets more bandwidth from several
/// streams than from one.
const STREAMS: usize = 2;

/// The streams through one array.
#[derive(Clone, Copy)]
struct Streams {
    /// The walk of the first stream.
    walk: Walk,
    /// The bytes from one stream to the next.
    spacing: usize,
}

/// The decode kernel's prefetcher. It asks for the next key chunk's keys and values, little by
/// little, while the current chunk is worked on.
#[derive(Clone, Copy)]
pub(super) struct StreamPrefetcher {
    /// Those of the keys, and then those of the values.
    arrays: [Streams; 2],
    /// The bytes that the products read between two bursts of prefetches, and how many of them are
    /// left until the next burst.
    period: isize,
    left: isize,
}

impl StreamPrefetcher {
    /// Prepares to fetch the `next` key chunk. During the current chunk, the calls of
    /// [`follow`](Self::follow) will add up to `reads` times that chunk's bytes.
    #[inline(always)]
    pub(super) fn new(next: Kv<Region>, reads: f32) -> Self {
        let bytes_per_line =
            (next.k.bytes() + next.v.bytes()) as f32 / (next.k.lines() + next.v.lines()) as f32;
        Self {
            arrays: [next.k, next.v].map(|region| Streams {
                walk: Walk::new(region, LINE),
                spacing: region.rows / STREAMS * region.stride,
            }),
            period: (((2 * STREAMS) as f32 * bytes_per_line * reads) as isize).max(1),
            left: 0,
        }
    }

    /// Reports that a product has read `bytes` more, and prefetches enough to keep pace.
    #[inline(always)]
    pub(super) fn follow<S: Simd>(&mut self, simd: S, bytes: usize) {
        self.left -= bytes as isize;
        while self.left < 0 {
            self.left += self.period;
            for Streams { walk, spacing } in &mut self.arrays {
                for stream in 0..STREAMS {
                    prefetch(simd, walk.next.wrapping_add(stream * *spacing).cast());
                }
                walk.advance();
            }
        }
    }
}

/// Asks for memory that a Q block needs next, a little at each iteration of a product's loop.
#[derive(Clone, Copy)]
pub(super) struct BlockPrefetcher {
    walks: [Walk; 2],
    /// The cache lines to fetch from each region in one iteration.
    lines: usize,
}

impl BlockPrefetcher {
    /// Spreads the fetching of both regions over `iterations`. Any further iterations fetch past
    /// their ends, which is harmless.
    #[inline(always)]
    pub(super) fn new(regions: Kv<Region>, iterations: usize) -> Self {
        let lines = regions.k.lines().max(regions.v.lines()).div_ceil(iterations.max(1)).min(16);
        let hops = (lines * iterations).max(1);
        let walk = |region: Region| Walk::new(region, region.bytes().div_ceil(hops).min(LINE));
        Self { walks: [regions.k, regions.v].map(walk), lines }
    }

    /// Fetches one iteration's share.
    #[inline(always)]
    pub(super) fn advance<S: Simd>(&mut self, simd: S) {
        for _ in 0..self.lines {
            for walk in &mut self.walks {
                prefetch(simd, walk.next.cast());
                walk.advance();
            }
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
