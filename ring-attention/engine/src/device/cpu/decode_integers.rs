//! The decode kernel's products for int8 rows on AVX2, in 16-bit integers.
//!
//! As soon as a few heads share a key, decoding is bound by arithmetic, and widening bytes to f32 costs
//! more than 8 bits save. To integers it takes a quarter of the instructions. So each query, and its
//! weights for each key chunk, are rounded to 15 bits and a sign, which is 258 times as fine as the rows.
// Indexed loops over arrays of constant length unroll, and keep the vectors in registers.
#![allow(clippy::needless_range_loop)]

use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice};
use fearless_simd::{Avx2, kernel};

use super::{
    decode_part::KEYS_PER_CHUNK,
    decode_products::{BlendFactors, DecodeProducts, KeyRows, QUERIES, Weights},
    math::{Blend, apart},
    params::CpuParams,
    prefetch::StreamPrefetcher,
    simd::Simd,
    stored::Stored,
};
use crate::spec::ROUNDER;

/// The columns in a vector of integers. Heads must be multiples of it.
const COLUMNS: usize = 16;
/// The lanes of a vector of f32, and of a tile.
const LEN: usize = 8;
const WIDTH: usize = 2 * LEN;
const LARGEST: f32 = i16::MAX as f32;

pub(super) struct InIntegers {
    avx2: Avx2,
    /// What each query's integers stand for.
    units: [f32; WIDTH],
}

impl InIntegers {
    /// `None` on other instructions, and for other heads.
    #[inline(always)]
    pub(super) fn new<S: Simd>(simd: S, params: &CpuParams) -> Option<Self> {
        let fits = params.dims.kv_columns().into_iter().all(|columns| columns % COLUMNS == 0);
        let avx2 = fearless_simd::Simd::level(simd.base()).as_avx2()?;
        (S::LEN == LEN && params.has_integers && fits).then_some(Self { avx2, units: [0.0; WIDTH] })
    }
}

impl<S: Simd> DecodeProducts<S, i8> for InIntegers {
    /// A query's integers take the first half of its row.
    #[inline(always)]
    fn prepare(&mut self, queries: &mut [f32], columns: usize) {
        for (query, unit) in queries.chunks_exact_mut(columns).zip(&mut self.units) {
            // Among numbers without a sign, the order of the bits puts infinity and NaN last.
            let size = f32::from_bits(query.iter().fold(0, |most, x| most.max(x.abs().to_bits())));
            let factor = Some(LARGEST / size).filter(|it| it.is_finite()).unwrap_or(0.0);
            for vector in 0..columns / COLUMNS {
                let (wide, mut integers) = (query.as_chunks::<COLUMNS>().0[vector], [0; COLUMNS]);
                for column in 0..COLUMNS {
                    integers[column] = (wide[column] * factor + ROUNDER).to_bits() as i16;
                }
                query.as_chunks_mut::<LEN>().0[vector] = cast(integers);
            }
            *unit = size / LARGEST;
        }
    }

    #[inline(always)]
    fn scores(
        &self,
        _: S,
        keys: KeyRows<i8>,
        queries: &[f32],
        out: &mut [f32],
        prefetcher: &mut StreamPrefetcher,
    ) {
        scores(self, keys, queries, out, prefetcher);
    }

    /// Rows in 8 bits are all finite, so the queries always come together, from the first lane.
    #[inline(always)]
    fn weighted(
        &self,
        _: S,
        values: KeyRows<i8>,
        weights: Weights,
        sums: &mut [f32],
        blend: Blend<S>,
        prefetcher: &mut StreamPrefetcher,
    ) {
        let BlendFactors { keep, take } = &BlendFactors::new(blend);
        weighted(self.avx2, values, weights.tile, sums, BlendFactors { keep, take }, prefetcher);
    }
}

#[inline(always)]
fn scores(
    &InIntegers { avx2, ref units }: &InIntegers,
    keys: KeyRows<i8>,
    queries: &[f32],
    out: &mut [f32],
    prefetcher: &mut StreamPrefetcher,
) {
    #[inline(always)]
    fn all<const Q: usize>(
        avx2: Avx2,
        first: usize,
        keys: KeyRows<i8>,
        queries: &[f32],
        units: [f32; QUERIES],
        out: &mut [f32],
        mut prefetcher: StreamPrefetcher,
    ) -> StreamPrefetcher {
        let (KeyRows { elements, starts, columns }, vectors) = (keys, keys.columns / COLUMNS);
        let mut rows: [&[[f32; LEN]]; Q] = [&[]; Q];
        for q in 0..Q {
            rows[q] = &queries[(first + q) * columns..].as_chunks().0[..vectors];
        }
        for (starts, out) in starts.chunks(2).zip(out.as_chunks_mut::<WIDTH>().0.chunks_mut(2)) {
            prefetcher.follow(avx2, 2 * columns);
            // An odd key at the end is its own partner.
            let (one, other) = (&elements[starts[0]..], &elements[starts[starts.len() - 1]..]);
            let codes = [&one.as_chunks().0[..vectors], &other.as_chunks().0[..vectors]];
            let mut sums = [[cast([0; LEN]); QUERIES]; 2];
            for vector in 0..vectors {
                let wide = [widen(avx2, codes[0][vector]), widen(avx2, codes[1][vector])];
                for q in 0..Q {
                    for k in 0..2 {
                        sums[k][q] = add_products(avx2, sums[k][q], wide[k], cast(rows[q][vector]));
                    }
                }
            }
            let group = first / QUERIES % (WIDTH / QUERIES);
            out[0].as_chunks_mut().0[group] = totals(avx2, sums[0], units, i8::scale(one, columns));
            if let Some(out) = out.get_mut(1) {
                out.as_chunks_mut().0[group] =
                    totals(avx2, sums[1], units, i8::scale(other, columns));
            }
        }
        prefetcher
    }
    let count = queries.len() / keys.columns;
    for first in (0..count).step_by(QUERIES) {
        let (given, units) = (*prefetcher, units.as_chunks().0[first / QUERIES]);
        *prefetcher = match count - first {
            1 => apart(
                avx2,
                #[inline(always)]
                || all::<1>(avx2, first, keys, queries, units, out, given),
            ),
            2 => apart(
                avx2,
                #[inline(always)]
                || all::<2>(avx2, first, keys, queries, units, out, given),
            ),
            3 => apart(
                avx2,
                #[inline(always)]
                || all::<3>(avx2, first, keys, queries, units, out, given),
            ),
            _ => apart(
                avx2,
                #[inline(always)]
                || all::<4>(avx2, first, keys, queries, units, out, given),
            ),
        };
    }
}

/// Two neighbouring keys: where their values start, and the two weights of each of a vector of queries.
#[derive(Clone, Copy, Default)]
struct KeyPair {
    starts: [usize; 2],
    weights: [i32; LEN],
}

#[inline(always)]
fn weighted(
    avx2: Avx2,
    values: KeyRows<i8>,
    weights: &[f32],
    sums: &mut [f32],
    blend: BlendFactors<&[f32]>,
    prefetcher: &mut StreamPrefetcher,
) {
    let (columns, rows) = (values.columns, cast_slice::<_, [[f32; LEN]; 2]>(weights));
    let mut pairs = [KeyPair::default(); KEYS_PER_CHUNK / 2];
    for (half, sums) in sums.chunks_mut(LEN * columns).enumerate() {
        let mut largest = [0.0; LEN];
        for row in rows {
            largest = larger(avx2, largest, row[half]);
        }
        let (mut factors, mut take) = ([0.0; LEN], [0.0; LEN]);
        for lane in 0..LEN {
            factors[lane] = LARGEST / largest[lane];
            take[lane] = blend.take[half * LEN + lane] * largest[lane] / LARGEST;
        }
        let ((twos, odd), (starts, last)) = (rows.as_chunks::<2>(), values.starts.as_chunks::<2>());
        for ((pair, [one, other]), &starts) in pairs.iter_mut().zip(twos).zip(starts) {
            *pair = KeyPair { starts, weights: round_pairs(avx2, one[half], other[half], factors) };
        }
        if let ([row], &[start]) = (odd, last) {
            let weights = round_pairs(avx2, row[half], [0.0; LEN], factors);
            pairs[twos.len()] = KeyPair { starts: [start; 2], weights };
        }
        let (pairs, keep) = (&pairs[..rows.len().div_ceil(2)], &blend.keep[half * LEN..]);
        for (first, sums) in (0..).step_by(QUERIES).zip(sums.chunks_mut(QUERIES * columns)) {
            let (blend, given) =
                (BlendFactors { keep: &keep[first..], take: &take[first..] }, *prefetcher);
            let strips = Strips { avx2, values, pairs, first, blend };
            *prefetcher = match sums.len() / columns {
                1 => apart(
                    avx2,
                    #[inline(always)]
                    || strips.all::<1, 2>(sums, given),
                ),
                2 => apart(
                    avx2,
                    #[inline(always)]
                    || strips.all::<2, 2>(sums, given),
                ),
                3 => apart(
                    avx2,
                    #[inline(always)]
                    || strips.all::<3, 1>(sums, given),
                ),
                _ => apart(
                    avx2,
                    #[inline(always)]
                    || strips.all::<4, 1>(sums, given),
                ),
            };
        }
    }
}

/// The weighted sums of the queries from the lane `first` on.
#[derive(Clone, Copy)]
struct Strips<'a> {
    avx2: Avx2,
    values: KeyRows<'a, i8>,
    pairs: &'a [KeyPair],
    first: usize,
    blend: BlendFactors<&'a [f32]>,
}

impl Strips<'_> {
    /// For `Q` queries, `V` vectors of integers at a time.
    #[inline(always)]
    fn all<const Q: usize, const V: usize>(
        self,
        out: &mut [f32],
        mut prefetcher: StreamPrefetcher,
    ) -> StreamPrefetcher {
        let (columns, step) = (self.values.columns, V * COLUMNS);
        for column in (0..columns - columns % step).step_by(step) {
            self.strip::<Q, V>(column, out, &mut prefetcher);
        }
        if columns % step > 0 {
            self.strip::<Q, 1>(columns - COLUMNS, out, &mut prefetcher);
        }
        prefetcher
    }

    #[inline(always)]
    fn strip<const Q: usize, const V: usize>(
        self,
        column: usize,
        out: &mut [f32],
        prefetcher: &mut StreamPrefetcher,
    ) {
        let Self { avx2, values: KeyRows { elements, columns, .. }, pairs, first, blend } = self;
        let (mut sums, elements) = ([[[cast([0; LEN]); 2]; V]; Q], &elements[column..]);
        // With this end, one comparison shows that a row's strip is within the memory.
        let strips = elements[V * COLUMNS - 1..].len();
        for &KeyPair { starts: [one, other], ref weights } in pairs {
            prefetcher.follow(avx2, 2 * V * COLUMNS);
            assert!(one < strips);
            let one = elements[one..][..V * COLUMNS].as_chunks().0;
            assert!(other < strips);
            let other = elements[other..][..V * COLUMNS].as_chunks().0;
            for v in 0..V {
                let wide = widen_pairs(avx2, one[v], other[v]);
                for q in 0..Q {
                    let weight = cast([weights[(first & QUERIES) + q]; LEN]);
                    for half in 0..2 {
                        sums[q][v][half] = add_products(avx2, sums[q][v][half], wide[half], weight);
                    }
                }
            }
        }
        for q in 0..Q {
            let means = out[q * columns + column..][..V * COLUMNS].as_chunks_mut::<LEN>().0;
            for v in 0..V {
                for (mean, sum) in means[2 * v..].iter_mut().zip(in_order(avx2, sums[q][v])) {
                    *mean = blended(avx2, *mean, sum, blend.keep[q], blend.take[q]);
                }
            }
        }
    }
}

kernel!(
    #[inline(always)]
    fn widen(avx2: Avx2, codes: [i8; COLUMNS]) -> __m256i {
        _mm256_cvtepi8_epi16(cast(codes))
    }
);

// Each lane gets one column of both rows: columns 0 to 3 and 8 to 11, and then the rest.
kernel!(
    #[inline(always)]
    fn widen_pairs(avx2: Avx2, one: [i8; COLUMNS], other: [i8; COLUMNS]) -> [__m256i; 2] {
        let (one, other) = (_mm256_cvtepi8_epi16(cast(one)), _mm256_cvtepi8_epi16(cast(other)));
        [_mm256_unpacklo_epi16(one, other), _mm256_unpackhi_epi16(one, other)]
    }
);

// Puts the sums of those columns back in order.
kernel!(
    #[inline(always)]
    fn in_order(avx2: Avx2, sums: [__m256i; 2]) -> [__m256i; 2] {
        let [low, high] = sums;
        [_mm256_permute2x128_si256::<0x20>(low, high), _mm256_permute2x128_si256::<0x31>(low, high)]
    }
);

kernel!(
    #[inline(always)]
    fn add_products(avx2: Avx2, sums: __m256i, left: __m256i, right: __m256i) -> __m256i {
        _mm256_add_epi32(sums, _mm256_madd_epi16(left, right))
    }
);

// The total of each of four vectors. With heads of up to 1,024, half of one still fits an integer.
kernel!(
    #[inline(always)]
    fn totals(avx2: Avx2, sums: [__m256i; 4], units: [f32; 4], scale: f32) -> [f32; 4] {
        let [a, b, c, d] = sums;
        let low = _mm256_add_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
        let high = _mm256_add_epi32(_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
        let halves =
            _mm256_add_epi32(_mm256_unpacklo_epi64(low, high), _mm256_unpackhi_epi64(low, high));
        let halves = _mm256_cvtepi32_ps(halves);
        let totals = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves));
        cast(_mm_mul_ps(_mm_mul_ps(totals, cast(units)), _mm_set1_ps(scale)))
    }
);

// Weights have no sign, so the order of their bits puts a NaN last.
kernel!(
    #[inline(always)]
    fn larger(avx2: Avx2, one: [f32; LEN], other: [f32; LEN]) -> [f32; LEN] {
        cast(_mm256_max_epu32(cast(one), cast(other)))
    }
);

// A product that is not finite, as where all weights are 0, rounds to an integer whose low half is 0.
kernel!(
    #[inline(always)]
    fn round_pairs(
        avx2: Avx2,
        low: [f32; LEN],
        high: [f32; LEN],
        factors: [f32; LEN],
    ) -> [i32; LEN] {
        let low = _mm256_cvtps_epi32(_mm256_mul_ps(cast(low), cast(factors)));
        let high = _mm256_cvtps_epi32(_mm256_mul_ps(cast(high), cast(factors)));
        cast(_mm256_blend_epi16::<0b1010_1010>(low, _mm256_slli_epi32::<16>(high)))
    }
);

kernel!(
    #[inline(always)]
    fn blended(avx2: Avx2, mean: [f32; LEN], sums: __m256i, keep: f32, take: f32) -> [f32; LEN] {
        let kept = _mm256_mul_ps(cast(mean), _mm256_set1_ps(keep));
        cast(_mm256_fmadd_ps(_mm256_cvtepi32_ps(sums), _mm256_set1_ps(take), kept))
    }
);
