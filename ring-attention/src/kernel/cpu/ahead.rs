//! Prefetching for the decode kernel. It does nothing except on x86-64.

use fearless_simd::Simd;

/// Bytes in a cache line.
const LINE: usize = 64;

/// Asks for the next chunk of keys and of values, little by little, while this one is worked on.
///
/// The halves of each are fetched in turn, because a core gets more from four streams than from one.
/// The addresses are only hints, and may lie past the end.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    streams: [*const i8; 4],
    /// log₂ of how many times the products read each byte.
    slowdown: u32,
}

impl Ahead {
    /// Each array starts at the current chunk, which has so many elements, and is read so many times.
    #[inline(always)]
    pub(super) fn new<T>(arrays: [(&[T], usize); 2], reads: usize) -> Self {
        let half = |(array, len): (&[T], usize), number: usize| {
            array.as_ptr().wrapping_add(len + number * len / 2).cast()
        };
        let streams = std::array::from_fn(|stream| half(arrays[stream % 2], stream / 2));
        Self { streams, slowdown: reads.ilog2() }
    }

    /// Keeps pace with a product that reads so many bytes.
    #[inline(always)]
    pub(super) fn follow<S: Simd>(&mut self, _simd: S, bytes: usize) {
        for _ in 0..bytes.div_ceil(LINE) {
            let [next, b, c, d] = self.streams;
            #[cfg(target_arch = "x86_64")]
            if let Some(avx2) = _simd.level().as_avx2() {
                prefetch(avx2, next);
            }
            self.streams = [b, c, d, next.wrapping_add(bytes.min(LINE) >> self.slowdown)];
        }
    }
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn prefetch(avx2: Avx2, address: *const i8) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address);
    }
);
