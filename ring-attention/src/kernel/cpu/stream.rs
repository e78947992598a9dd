//! The products of the decode kernel, which stream keys and values through the registers.
// Indexed loops over arrays of constant length unroll, and keep the vectors in registers.
#![allow(clippy::needless_range_loop)]

use fearless_simd::prelude::*;
use half::{bf16, f16};

use super::{isa::width, math::apart};

/// Bytes in a cache line.
const LINE: usize = 64;
/// The most queries that share one read of a key or a value.
const QUERIES: usize = 4;

/// An element of a key or a value, which widens to f32 on its way into a register.
pub(super) trait Stored: Copy + Sync {
    fn wide(self) -> f32;

    /// As many elements as a vector has lanes.
    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[Self]) -> S::f32s {
        S::f32s::from_fn(
            simd,
            #[inline(always)]
            |lane| elements[lane].wide(),
        )
    }
}

impl Stored for f32 {
    #[inline(always)]
    fn wide(self) -> f32 {
        self
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[Self]) -> S::f32s {
        S::f32s::from_slice(simd, elements)
    }
}

impl Stored for bf16 {
    #[inline(always)]
    fn wide(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Stored for f16 {
    /// With no branch and no subnormal on the way, so that it vectorises.
    #[inline(always)]
    fn wide(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let (sign, size) = ((bits & 0x8000) << 16, bits & 0x7fff);
        let rebias = if size >= 0x7c00 { 255 - 31 } else { 127 - 15 };
        let tiny = (size as i32 as f32 / (1 << 24) as f32).to_bits();
        f32::from_bits(sign | if size < 0x400 { tiny } else { (size << 13) + (rebias << 23) })
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn load<S: Simd>(simd: S, elements: &[Self]) -> S::f32s {
        let mut wide = [0.0; 16];
        let wide = &mut wide[..S::f32s::LEN];
        match simd.level().as_avx2() {
            Some(avx2) => {
                for (wide, eight) in wide.as_chunks_mut().0.iter_mut().zip(elements.as_chunks().0) {
                    *wide = x86::widen(avx2, *eight);
                }
            }
            None => wide.iter_mut().zip(elements).for_each(|(wide, x)| *wide = x.wide()),
        }
        S::f32s::from_slice(simd, wide)
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, _mm256_cvtph_ps};

    use half::f16;

    fearless_simd::kernel!(
        #[inline(always)]
        pub(super) fn widen(avx2: Avx2, eight: [f16; 8]) -> [f32; 8] {
            bytemuck::cast(_mm256_cvtph_ps(bytemuck::cast(eight)))
        }
    );

    fearless_simd::kernel!(
        #[inline(always)]
        pub(super) fn prefetch(avx2: Avx2, address: *const i8) {
            _mm_prefetch::<_MM_HINT_T0>(address);
        }
    );
}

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
    /// Each array starts at the current chunk, which has so many elements.
    #[inline(always)]
    pub(super) fn new<T>(arrays: [(&[T], usize); 2], queries: usize) -> Self {
        let half = |(array, len): (&[T], usize), number: usize| {
            array.as_ptr().wrapping_add(len + number * len / 2).cast()
        };
        let streams = std::array::from_fn(|stream| half(arrays[stream % 2], stream / 2));
        Self { streams, slowdown: queries.div_ceil(QUERIES).ilog2() }
    }

    /// Keeps pace with a product that reads so many bytes.
    #[inline(always)]
    fn follow<S: Simd>(&mut self, _simd: S, bytes: usize) {
        for _ in 0..bytes.div_ceil(LINE) {
            let [next, b, c, d] = self.streams;
            #[cfg(target_arch = "x86_64")]
            if let Some(avx2) = _simd.level().as_avx2() {
                x86::prefetch(avx2, next);
            }
            self.streams = [b, c, d, next.wrapping_add(bytes.min(LINE) >> self.slowdown)];
        }
    }
}

/// Calls `$work::<S, T, QUERIES, OTHERS>(simd, first, ..., ahead)` on all of `$count` queries, a few at a
/// time. `QUERIES × OTHERS` sums fit in the registers.
macro_rules! by_queries {
    ($simd:ident, $ahead:ident, $count:expr, $work:ident($($argument:expr),*)) => {
        for first in (0..$count).step_by(QUERIES) {
            *$ahead = match $count - first {
                1 => apart($simd, #[inline(always)] || $work::<S, T, 1, 4>($simd, first, $($argument),*, *$ahead)),
                2 => apart($simd, #[inline(always)] || $work::<S, T, 2, 4>($simd, first, $($argument),*, *$ahead)),
                3 => apart($simd, #[inline(always)] || $work::<S, T, 3, 2>($simd, first, $($argument),*, *$ahead)),
                _ => apart($simd, #[inline(always)] || $work::<S, T, 4, 2>($simd, first, $($argument),*, *$ahead)),
            };
        }
    };
}

/// `out[key][query] = keys[key] · queries[query]`, for each key that `out` has a row for.
#[inline(always)]
pub(super) fn scores<S: Simd, T: Stored>(
    simd: S,
    (keys, columns): (&[T], usize),
    queries: &[f32],
    out: &mut [f32],
    ahead: &mut Ahead,
) {
    #[inline(always)]
    fn all<S: Simd, T: Stored, const Q: usize, const K: usize>(
        simd: S,
        first: usize,
        (keys, columns): (&[T], usize),
        (queries, out): (&[f32], &mut [f32]),
        mut ahead: Ahead,
    ) -> Ahead {
        let (width, queries) = (width::<S>(), &queries[first * columns..][..Q * columns]);
        let count = out.len() / width;
        for key in (0..count - count % K).step_by(K) {
            let (keys, out) = (&keys[key * columns..], &mut out[key * width + first..]);
            dots::<S, T, Q, K>(simd, (keys, columns), (queries, out), &mut ahead);
        }
        for key in count - count % K..count {
            let (keys, out) = (&keys[key * columns..], &mut out[key * width + first..]);
            dots::<S, T, Q, 1>(simd, (keys, columns), (queries, out), &mut ahead);
        }
        ahead
    }
    by_queries!(simd, ahead, queries.len() / columns, all((keys, columns), (queries, out)));
}

#[inline(always)]
fn dots<S: Simd, T: Stored, const Q: usize, const K: usize>(
    simd: S,
    (keys, columns): (&[T], usize),
    (queries, out): (&[f32], &mut [f32]),
    ahead: &mut Ahead,
) {
    let (len, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
    let keys: [&[T]; K] = std::array::from_fn(|k| &keys[k * columns..][..columns]);
    let queries: [&[f32]; Q] = std::array::from_fn(|q| &queries[q * columns..][..columns]);
    let mut sums = [[zero; Q]; K];
    for column in (0..columns / len).map(|vector| vector * len) {
        ahead.follow(simd, K * len * size_of::<T>());
        let mut vectors = [zero; K];
        for k in 0..K {
            vectors[k] = T::load(simd, &keys[k][column..column + len]);
        }
        for q in 0..Q {
            let query = S::f32s::from_slice(simd, &queries[q][column..column + len]);
            for k in 0..K {
                sums[k][q] = vectors[k].mul_add(query, sums[k][q]);
            }
        }
    }
    for k in 0..K {
        let out = &mut out[k * width::<S>()..][..Q];
        for q in 0..Q {
            out[q] = sums[k][q].reduce_sum();
        }
        for rest in columns - columns % len..columns {
            for q in 0..Q {
                out[q] += keys[k][rest].wide() * queries[q][rest];
            }
        }
    }
}

/// `sums[query] = sums[query] · keep[lane] + Σ_key weights[key][lane] · values[key]`, where the lanes of
/// the queries start at `lane`.
#[inline(always)]
pub(super) fn weighted<S: Simd, T: Stored>(
    simd: S,
    (values, columns): (&[T], usize),
    (weights, lane): (&[f32], usize),
    (sums, keep): (&mut [f32], &[f32]),
    ahead: &mut Ahead,
) {
    #[inline(always)]
    fn all<S: Simd, T: Stored, const Q: usize, const V: usize>(
        simd: S,
        first: usize,
        (values, columns): (&[T], usize),
        (weights, lane): (&[f32], usize),
        (sums, keep): (&mut [f32], &[f32]),
        mut ahead: Ahead,
    ) -> Ahead {
        let (len, weights) = (S::f32s::LEN, (weights, lane + first));
        let (sums, keep) = (&mut sums[first * columns..][..Q * columns], &keep[weights.1..][..Q]);
        let mut column = 0;
        while column + V * len <= columns {
            strip::<S, T, Q, V>(simd, (values, columns, column), weights, (sums, keep), &mut ahead);
            column += V * len;
        }
        while column + len <= columns {
            strip::<S, T, Q, 1>(simd, (values, columns, column), weights, (sums, keep), &mut ahead);
            column += len;
        }
        for rest in column..columns {
            for q in 0..Q {
                let rows = weights.0.chunks_exact(width::<S>()).zip(values.chunks_exact(columns));
                let sum: f32 =
                    rows.map(|(lanes, row)| lanes[weights.1 + q] * row[rest].wide()).sum();
                sums[q * columns + rest] = sums[q * columns + rest] * keep[q] + sum;
            }
        }
        ahead
    }
    let count = sums.len() / columns;
    by_queries!(simd, ahead, count, all((values, columns), (weights, lane), (sums, keep)));
}

/// `V` vectors of columns, from `column` on, of the sums of `Q` queries.
#[inline(always)]
fn strip<S: Simd, T: Stored, const Q: usize, const V: usize>(
    simd: S,
    (values, columns, column): (&[T], usize, usize),
    (weights, lane): (&[f32], usize),
    (out, keep): (&mut [f32], &[f32]),
    ahead: &mut Ahead,
) {
    let (len, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
    let mut sums = [[zero; V]; Q];
    let mut rows = &values[..weights.len() / width::<S>() * columns];
    for weights in weights.chunks_exact(width::<S>()) {
        ahead.follow(simd, V * len * size_of::<T>());
        let row;
        (row, rows) = rows.split_at(columns);
        let (weights, row) = (&weights[lane..lane + Q], &row[column..column + V * len]);
        let mut vectors = [zero; V];
        for v in 0..V {
            vectors[v] = T::load(simd, &row[v * len..][..len]);
        }
        for q in 0..Q {
            let weight = S::f32s::splat(simd, weights[q]);
            for v in 0..V {
                sums[q][v] = vectors[v].mul_add(weight, sums[q][v]);
            }
        }
    }
    for q in 0..Q {
        for v in 0..V {
            let out = &mut out[q * columns + column + v * len..][..len];
            S::f32s::from_slice(simd, out).mul_add(keep[q], sums[q][v]).store_slice(out);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::isa::{Isa, Vectorised},
        *,
    };

    struct Widen<'a, T>(&'a [T]);

    impl<T: Stored> Vectorised for Widen<'_, T> {
        type Output = Vec<f32>;

        #[inline(always)]
        fn run<S: Simd, const ROWS: usize>(self, simd: S) -> Vec<f32> {
            let vectors = self.0.chunks_exact(S::f32s::LEN).map(|chunk| T::load(simd, chunk));
            vectors.flat_map(|vector| vector.as_slice().to_vec()).collect()
        }
    }

    #[test]
    fn every_16_bit_value_widens_exactly() {
        fn check<T: Stored + Into<f32>>(from_bits: fn(u16) -> T) {
            let all: Vec<_> = (0..=u16::MAX).map(from_bits).collect();
            for isa in Isa::available() {
                for (&narrow, wide) in all.iter().zip(isa.run(Widen(&all))) {
                    let exact: f32 = narrow.into();
                    let same =
                        |x: f32| x.to_bits() == exact.to_bits() || x.is_nan() && exact.is_nan();
                    assert!(same(wide) && same(narrow.wide()), "{isa:?}: {exact} became {wide}");
                }
            }
        }
        check(f16::from_bits);
        check(bf16::from_bits);
    }
}
