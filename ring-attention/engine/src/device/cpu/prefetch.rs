//! Prefetching. It does nothing except on x86-64.

use super::simd::Simd;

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

    /// The cache lines that all the rows do.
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

/// Parts of an array that are fetched side by side, because a core gets more from several streams.
const STREAMS: usize = 2;

/// For decoding: asks for the next chunk of keys and of values, little by little, while this one is
/// worked on.
#[derive(Clone, Copy)]
pub(super) struct StreamPrefetcher {
    /// For each array, the walk of its first stream, and the bytes from stream to stream.
    arrays: [(Walk, usize); 2],
    /// The bytes that the products read between two bursts, and that are left until the next.
    period: isize,
    left: isize,
}

impl StreamPrefetcher {
    /// For the `next` chunk. In the course of the current one, [`follow`](Self::follow) will be told of
    /// its bytes so many times over.
    #[inline(always)]
    pub(super) fn new(next: [Region; 2], reads: f32) -> Self {
        let share =
            (next[0].bytes() + next[1].bytes()) as f32 / (next[0].lines() + next[1].lines()) as f32;
        Self {
            arrays: next
                .map(|region| (Walk::new(region, LINE), region.rows / STREAMS * region.stride)),
            period: (((2 * STREAMS) as f32 * share * reads) as isize).max(1),
            left: 0,
        }
    }

    /// Keeps pace with a product that reads so many bytes.
    #[inline(always)]
    pub(super) fn follow<S: Simd>(&mut self, simd: S, bytes: usize) {
        self.left -= bytes as isize;
        while self.left < 0 {
            self.left += self.period;
            for (walk, apart) in &mut self.arrays {
                for stream in 0..STREAMS {
                    prefetch(simd, walk.next.wrapping_add(stream * *apart).cast());
                }
                walk.advance();
            }
        }
    }
}

/// Asks for memory that a Q block needs next, a little at each turn of a product.
#[derive(Clone, Copy)]
pub(super) struct BlockPrefetcher {
    walks: [Walk; 2],
    /// Lines of each region per turn.
    lines: usize,
}

impl BlockPrefetcher {
    /// Spreads the regions over so many turns. Any further turns go on past their ends.
    #[inline(always)]
    pub(super) fn new(regions: [Region; 2], turns: usize) -> Self {
        let lines = regions[0].lines().max(regions[1].lines()).div_ceil(turns.max(1)).min(16);
        let hops = (lines * turns).max(1);
        let walk = |region: Region| Walk::new(region, region.bytes().div_ceil(hops).min(LINE));
        Self { walks: regions.map(walk), lines }
    }

    #[inline(always)]
    pub(super) fn turn<S: Simd>(&mut self, simd: S) {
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
