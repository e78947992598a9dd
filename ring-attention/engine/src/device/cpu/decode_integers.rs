//! The decode kernel's products for int8 rows, in 16-bit integers.
//!
//! As soon as a few heads share a key, decoding is bound by arithmetic, and widening bytes to f32 costs
//! more than 8 bits save. To integers it takes a quarter of the instructions. So each query, and its
//! weights for each key chunk, are rounded to 15 bits and a sign, which is 258 times as fine as the rows.
//!
//! With heads of up to 1,024, half of a score's terms still fit an integer.
// Indexed loops over arrays of constant length unroll, and keep the vectors in registers.
#![allow(clippy::needless_range_loop)]

use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use fearless_simd::kernel;

use super::{
    decode_part::KEYS_PER_CHUNK,
    decode_products::{BlendFactors, DecodeProducts, KeyRows, QUERIES, Weights},
    isa::{MAX_WIDTH, VECTORS},
    math::Blend,
    params::CpuParams,
    prefetch::StreamPrefetcher,
    simd::{IntegerSimd, Simd},
    stored::Stored,
};
use crate::spec::ROUNDER;

/// The queries whose weights are rounded at once.
const EIGHT: usize = 8;
/// The bytes of the scale that follows a row's codes.
const SCALE: usize = size_of::<f32>();
const LARGEST: f32 = i16::MAX as f32;

pub(super) struct InIntegers<I> {
    integers: I,
    /// What each query's integers stand for.
    units: [f32; MAX_WIDTH],
}

impl<I: IntegerSimd> InIntegers<I> {
    /// The columns in a register. Heads must be multiples of it.
    const COLUMNS: usize = 2 * I::LANES;
    /// The lanes of a tile.
    const WIDTH: usize = VECTORS * I::LANES;

    /// `None` on other instructions, and for other heads.
    #[inline(always)]
    pub(super) fn new<S: Simd>(simd: S, params: &CpuParams) -> Option<Self> {
        let fits = params.dims.kv_columns().into_iter().all(|columns| columns % Self::COLUMNS == 0);
        let avx2 = fearless_simd::Simd::level(simd.base()).as_avx2()?;
        let integers =
            I::detect(avx2).filter(|_| S::LEN == I::LANES && params.has_integers && fits);
        Some(Self { integers: integers?, units: [0.0; MAX_WIDTH] })
    }
}

/// Calls `$work::<Q>` as a function of its own, for `Q` of so many queries.
macro_rules! for_queries {
    ($integers:expr, $count:expr, $of:ident.$work:ident($($argument:expr),*)) => {
        match $count {
            1 => $integers.apart(#[inline(always)] || $of.$work::<1>($($argument),*)),
            2 => $integers.apart(#[inline(always)] || $of.$work::<2>($($argument),*)),
            3 => $integers.apart(#[inline(always)] || $of.$work::<3>($($argument),*)),
            _ => $integers.apart(#[inline(always)] || $of.$work::<4>($($argument),*)),
        }
    };
}

impl<S: Simd, I: IntegerSimd> DecodeProducts<S, i8> for InIntegers<I> {
    /// A query's integers take the first half of its row.
    #[inline(always)]
    fn prepare(&mut self, queries: &mut [f32], columns: usize) {
        for (query, unit) in queries.chunks_exact_mut(columns).zip(&mut self.units) {
            // Among numbers without a sign, the order of the bits puts infinity and NaN last.
            let size = f32::from_bits(query.iter().fold(0, |most, x| most.max(x.abs().to_bits())));
            let factor = Some(LARGEST / size).filter(|it| it.is_finite()).unwrap_or(0.0);
            for run in 0..columns / 16 {
                let (wide, mut integers) = (query.as_chunks::<16>().0[run], [0; 16]);
                for column in 0..16 {
                    integers[column] = (wide[column] * factor + ROUNDER).to_bits() as i16;
                }
                query.as_chunks_mut::<8>().0[run] = cast(integers);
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
        let (integers, groups) = (self.integers, queries.chunks(QUERIES * keys.columns));
        for (group, (queries, &units)) in groups.zip(self.units.as_chunks().0).enumerate() {
            let (dots, given) = (Dots { integers, keys, queries, units, group }, *prefetcher);
            *prefetcher =
                for_queries!(integers, queries.len() / keys.columns, dots.all(out, given));
        }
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
        let (integers, columns, blend) = (self.integers, values.columns, BlendFactors::new(blend));
        let mut pairs = [KeyPair::default(); KEYS_PER_CHUNK / 2];
        let pairs = &mut pairs[..values.starts.len().div_ceil(2)];
        for (lane, sums) in (0..).step_by(EIGHT).zip(sums.chunks_mut(EIGHT * columns)) {
            let mut take = self.round_weights(weights.tile, lane, values.starts, pairs);
            take.iter_mut().zip(&blend.take[lane..]).for_each(|(unit, take)| *unit *= take);
            for (first, sums) in (0..).step_by(QUERIES).zip(sums.chunks_mut(QUERIES * columns)) {
                let blend =
                    BlendFactors { keep: &blend.keep[lane + first..], take: &take[first..] };
                let (strips, given) =
                    (Strips { integers, values, pairs, first, blend }, *prefetcher);
                *prefetcher = for_queries!(integers, sums.len() / columns, strips.all(sums, given));
            }
        }
    }
}

/// The scores of a group of queries.
#[derive(Clone, Copy)]
struct Dots<'a, I> {
    integers: I,
    keys: KeyRows<'a, i8>,
    queries: &'a [f32],
    units: [f32; QUERIES],
    /// Its number within the tile.
    group: usize,
}

impl<I: IntegerSimd> Dots<'_, I> {
    /// For `Q` queries, two keys at a time.
    #[inline(always)]
    fn all<const Q: usize>(
        self,
        out: &mut [f32],
        mut prefetcher: StreamPrefetcher,
    ) -> StreamPrefetcher {
        let Self { integers, keys: KeyRows { elements, starts, columns }, queries, units, .. } =
            self;
        let (registers, width) = (columns / InIntegers::<I>::COLUMNS, InIntegers::<I>::WIDTH);
        let (bytes, lane) =
            (registers * InIntegers::<I>::COLUMNS, self.group % (width / QUERIES) * QUERIES);
        let mut rows: [&[I::Lanes]; Q] = [&[]; Q];
        for q in 0..Q {
            rows[q] = cast_slice(&queries[q * columns..][..registers * I::LANES]);
            rows[q] = &rows[q][..registers];
        }
        let mut score = {
            #[inline(always)]
            |starts: [usize; 2]| {
                prefetcher.follow(integers.avx2(), 2 * bytes);
                let [one, other] = [&elements[starts[0]..], &elements[starts[1]..]];
                let [one, other] = [&one[..bytes + SCALE], &other[..bytes + SCALE]];
                let codes: [&[I::Codes]; 2] =
                    [cast_slice(&one[..bytes]), cast_slice(&other[..bytes])];
                let codes = [&codes[0][..registers], &codes[1][..registers]];
                let mut sums = [[integers.splat(0); QUERIES]; 2];
                for at in 0..registers {
                    let wide = [integers.widen(codes[0][at]), integers.widen(codes[1][at])];
                    for q in 0..Q {
                        let query = integers.load(rows[q][at]);
                        for k in 0..2 {
                            sums[k][q] = integers.add_products(sums[k][q], wide[k], query);
                        }
                    }
                }
                [
                    integers.totals(sums[0], units, i8::scale(one, bytes)),
                    integers.totals(sums[1], units, i8::scale(other, bytes)),
                ]
            }
        };
        let ((twos, last), mut outs) = (starts.as_chunks(), out.chunks_exact_mut(2 * width));
        for (&starts, out) in twos.iter().zip(&mut outs) {
            let [one, other] = score(starts);
            out[lane..][..QUERIES].copy_from_slice(&one);
            out[width + lane..][..QUERIES].copy_from_slice(&other);
        }
        // An odd key at the end is its own partner.
        if let &[start] = last {
            outs.into_remainder()[lane..][..QUERIES].copy_from_slice(&score([start; 2])[0]);
        }
        prefetcher
    }
}

/// Two neighbouring keys: where their values start, and the two weights of each of eight queries.
#[derive(Clone, Copy, Default)]
struct KeyPair {
    starts: [usize; 2],
    weights: [i32; EIGHT],
}

impl<I: IntegerSimd> InIntegers<I> {
    /// Fills the `pairs` for the queries from a `lane` of the `tile` on, and returns what their integers
    /// stand for.
    #[inline(always)]
    fn round_weights(
        &self,
        tile: &[f32],
        lane: usize,
        starts: &[usize],
        pairs: &mut [KeyPair],
    ) -> [f32; EIGHT] {
        let (avx2, group) = (self.integers.avx2(), lane % Self::WIDTH / EIGHT);
        let mut largest = [0.0; EIGHT];
        for row in tile.chunks_exact(Self::WIDTH) {
            largest = larger(avx2, largest, row.as_chunks().0[group]);
        }
        let (mut factors, mut units) = ([0.0; EIGHT], [0.0; EIGHT]);
        for lane in 0..EIGHT {
            (factors[lane], units[lane]) = (LARGEST / largest[lane], largest[lane] / LARGEST);
        }
        let (twos, (starts, last)) = (tile.chunks_exact(2 * Self::WIDTH), starts.as_chunks());
        if let (&[start], Some(pair)) = (last, pairs.last_mut()) {
            let row = twos.remainder().as_chunks().0[group];
            let weights = round_pairs(avx2, row, [0.0; EIGHT], factors);
            *pair = KeyPair { starts: [start; 2], weights };
        }
        for ((pair, two), &starts) in pairs.iter_mut().zip(twos).zip(starts) {
            let two = two.as_chunks().0;
            let weights = round_pairs(avx2, two[group], two[Self::WIDTH / EIGHT + group], factors);
            *pair = KeyPair { starts, weights };
        }
        units
    }
}

/// The weighted sums of the queries from the `first` of eight on.
#[derive(Clone, Copy)]
struct Strips<'a, I> {
    integers: I,
    values: KeyRows<'a, i8>,
    pairs: &'a [KeyPair],
    first: usize,
    blend: BlendFactors<&'a [f32]>,
}

impl<I: IntegerSimd> Strips<'_, I> {
    /// For `Q` queries.
    #[inline(always)]
    fn all<const Q: usize>(
        self,
        out: &mut [f32],
        mut prefetcher: StreamPrefetcher,
    ) -> StreamPrefetcher {
        let (columns, step, mut column) = (self.values.columns, InIntegers::<I>::COLUMNS, 0);
        // The sums may take half of the registers, of which there are twice as many as lanes.
        while const { 4 * Q <= I::LANES } && column + 2 * step <= columns {
            self.strip::<Q, 2>(column, out, &mut prefetcher);
            column += 2 * step;
        }
        for column in (column..columns).step_by(step) {
            self.strip::<Q, 1>(column, out, &mut prefetcher);
        }
        prefetcher
    }

    /// `V` registers of columns, from `column` on.
    #[inline(always)]
    fn strip<const Q: usize, const V: usize>(
        self,
        column: usize,
        out: &mut [f32],
        prefetcher: &mut StreamPrefetcher,
    ) {
        let Self { integers, values: KeyRows { elements, columns, .. }, pairs, first, blend } =
            self;
        let (mut sums, elements) = ([[[integers.splat(0); 2]; V]; Q], &elements[column..]);
        let step = InIntegers::<I>::COLUMNS;
        // With this end, one comparison shows that a row's strip is within the memory.
        let strips = elements[V * step - 1..].len();
        for &KeyPair { starts: [one, other], ref weights } in pairs {
            prefetcher.follow(integers.avx2(), 2 * V * step);
            assert!(one < strips);
            let one: &[I::Codes] = cast_slice(&elements[one..][..V * step]);
            assert!(other < strips);
            let other: &[I::Codes] = cast_slice(&elements[other..][..V * step]);
            for v in 0..V {
                let wide = integers.pair(integers.widen(one[v]), integers.widen(other[v]));
                for q in 0..Q {
                    let weight = integers.splat(weights[(first & QUERIES) + q]);
                    for half in 0..2 {
                        sums[q][v][half] =
                            integers.add_products(sums[q][v][half], wide[half], weight);
                    }
                }
            }
        }
        for q in 0..Q {
            let means: &mut [I::Lanes] =
                cast_slice_mut(&mut out[q * columns + column..][..V * step]);
            for v in 0..V {
                let sums = integers.in_order(sums[q][v]);
                for half in 0..2 {
                    let means = &mut means[2 * v + half];
                    *means = integers.blend(*means, sums[half], blend.keep[q], blend.take[q]);
                }
            }
        }
    }
}

// Weights have no sign, so the order of their bits puts a NaN last.
kernel!(
    #[inline(always)]
    fn larger(avx2: Avx2, one: [f32; EIGHT], other: [f32; EIGHT]) -> [f32; EIGHT] {
        cast(_mm256_max_epu32(cast(one), cast(other)))
    }
);

// A product that is not finite, as where all weights are 0, rounds to an integer whose low half is 0.
kernel!(
    #[inline(always)]
    fn round_pairs(
        avx2: Avx2,
        low: [f32; EIGHT],
        high: [f32; EIGHT],
        factors: [f32; EIGHT],
    ) -> [i32; EIGHT] {
        let low = _mm256_cvtps_epi32(_mm256_mul_ps(cast(low), cast(factors)));
        let high = _mm256_cvtps_epi32(_mm256_mul_ps(cast(high), cast(factors)));
        cast(_mm256_blend_epi16::<0b1010_1010>(low, _mm256_slli_epi32::<16>(high)))
    }
);
