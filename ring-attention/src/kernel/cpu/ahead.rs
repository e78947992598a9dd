//! Prefetching. It does nothing except on x86-64.

use super::simd::Simd;

/// Bytes in a cache line.
const LINE: usize = 64;

/// Parts of an array that are fetched side by side, because a core gets more from several streams.
const STREAMS: usize = 2;

/// Asks for the next chunk of keys and of values, little by little, while this one is worked on.
///
/// The addresses are only hints, and may lie past the end.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    /// For each array, the next address in its first stream, and the bytes from stream to stream.
    arrays: [(*const i8, usize); 2],
    /// The bytes that the products read between two bursts, and that are left until the next.
    period: isize,
    left: isize,
}

impl Ahead {
    /// Each array starts at the current chunk, which has so many elements. In the course of it,
    /// [`follow`](Self::follow) will be told of its bytes so many times over.
    #[inline(always)]
    pub(super) fn new<T>(arrays: [(&[T], usize); 2], reads: f32) -> Self {
        let next = |(array, len): (&[T], usize)| {
            (array.as_ptr().wrapping_add(len).cast(), len * size_of::<T>() / STREAMS)
        };
        Self {
            arrays: arrays.map(next),
            period: ((2 * STREAMS * LINE) as f32 * reads) as isize,
            left: 0,
        }
    }

    /// Keeps pace with a product that reads so many bytes.
    #[inline(always)]
    pub(super) fn follow<S: Simd>(&mut self, simd: S, bytes: usize) {
        self.left -= bytes as isize;
        while self.left < 0 {
            self.left += self.period;
            for (next, apart) in &mut self.arrays {
                for stream in 0..STREAMS {
                    prefetch(simd, next.wrapping_add(stream * *apart));
                }
                *next = next.wrapping_add(LINE);
            }
        }
    }
}

/// Asks for memory that a band needs next, a little at each turn of a product.
#[derive(Clone, Copy)]
pub(super) struct Trickle {
    /// For each array, the next address and the bytes to go on by.
    arrays: [(*const i8, usize); 2],
    /// Lines of each array per turn.
    lines: usize,
}

impl Trickle {
    /// Spreads the arrays over so many turns. Any further turns go on past their ends.
    #[inline(always)]
    pub(super) fn new(arrays: [&[u8]; 2], turns: usize) -> Self {
        let longest = arrays.iter().map(|array| array.len()).max().unwrap_or(0);
        let lines = longest.div_ceil(LINE * turns.max(1)).min(16);
        let hops = (lines * turns).max(1);
        let start = |array: &[u8]| (array.as_ptr().cast(), array.len().div_ceil(hops).min(LINE));
        Self { arrays: arrays.map(start), lines }
    }

    #[inline(always)]
    pub(super) fn turn<S: Simd>(&mut self, simd: S) {
        for _ in 0..self.lines {
            for (next, hop) in &mut self.arrays {
                prefetch(simd, *next);
                *next = next.wrapping_add(*hop);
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
