//! Products of bf16 operands on a matrix unit. Sums are f32, and only weights and dS are rounded.
//!
//! Q and dO each come with a factor for every lane, and multiplying it in would round them. So they
//! take only its power of two, which is exact. The rest, from 1 to 2, multiplies their products.
#![allow(clippy::needless_range_loop)]

use super::{
    pairs::{interleave, make_finite, padded_pairs},
    rounded_gradient::RoundedGradient,
    traits::Products,
};
use crate::device::cpu::{
    blocking::Blocking,
    head_array::HeadArray,
    isa::VECTORS,
    mask::TileMask,
    math::{self, Blend, Lanes, apart, load, splat, store},
    prefetch::BlockPrefetcher,
    simd::{PairSimd, Vector},
    tile::{TileBuffers, TileRows},
    transpose::transpose,
    unit::{LANES, MatrixUnit, PairRows, SPARE_ROWS, WIDTH},
    workers::carve,
};
use crate::spec::{Interval, Packed};

/// A packed tile is the rest of each lane's factor, and then `[pair of columns][lane]`.
#[derive(Clone, Copy)]
pub(in crate::device::cpu) struct Rounded<U>(pub(in crate::device::cpu) U);

/// A key chunk as `[key][pair of columns]`.
pub(in crate::device::cpu) struct Rows<'a> {
    first: usize,
    columns: usize,
    pairs: PairRows<'a>,
}

/// A key chunk as `[column][pair of keys]`.
pub(in crate::device::cpu) struct Columns<'a> {
    /// The first key of the first pair. It is even, so that no sum depends on where the chunk starts.
    first: usize,
    /// They have 0 for a NaN or an infinity, which a weight of 0 would not hide.
    pairs: PairRows<'a>,
    /// The array itself, if the chunk has such a value.
    non_finite: Option<HeadArray<'a>>,
    /// Room for a tile's rounded weights, as `[pair of keys][lane]`.
    weights: &'a mut [f32],
}

const SIGN_AND_EXPONENT: u32 = 0xff80_0000;

impl<U> Rounded<U> {
    /// The pairs in a row of [`Columns`] for so many keys. A product may start at any pair, and
    /// still reads a multiple of the unit's depth.
    #[inline(always)]
    fn key_pairs<S: PairSimd>(keys: usize) -> usize
    where
        U: MatrixUnit<S>,
    {
        padded_pairs(keys + 2 * (U::DEPTH - 1))
    }
}

/// Packs `part` of each of a tile's elements as `[lane][pair of columns]`, times the power of two of
/// its lane's factor.
#[inline(always)]
fn pack<S: PairSimd>(simd: S, tile: &TileRows, part: impl Fn(f32) -> f32, rows: &mut [f32]) {
    let rows = rows.chunks_exact_mut(padded_pairs(tile.columns));
    for (source, out) in tile.lanes[..WIDTH].iter().zip(rows) {
        let Some(row) = *source else {
            out.fill(0.0);
            continue;
        };
        let power = f32::from_bits(row.factor.to_bits() & SIGN_AND_EXPONENT);
        for (out, column) in out.as_chunks_mut::<LANES>().0.iter_mut().zip((0..).step_by(WIDTH)) {
            let (mut wide, start) = ([0.0; WIDTH], row.start + column);
            match tile.columns - column {
                WIDTH.. => tile.elements.scale(simd, start, power, &mut wide),
                rest => tile.elements.scale(simd, start, power, &mut wide[..rest]),
            }
            wide.iter_mut().for_each(|value| *value = part(*value));
            let [low, high] = load(simd, &wide);
            simd.round(low, high).store_slice(out);
        }
    }
}

impl<S: PairSimd, U: MatrixUnit<S>> Products<S> for Rounded<U> {
    type Rows<'a> = Rows<'a>;
    type Columns<'a> = Columns<'a>;
    type KvGradient<'a> = RoundedGradient<'a, U>;

    const ROWS: usize = 8;

    fn tile_len(columns: usize) -> usize {
        (1 + padded_pairs(columns)) * WIDTH
    }

    fn rows_len(keys: usize, columns: usize) -> usize {
        (keys + SPARE_ROWS) * padded_pairs(columns)
    }

    fn columns_len(keys: usize, columns: usize) -> usize {
        Self::key_pairs::<S>(keys + 1) * (WIDTH + 2 * columns + SPARE_ROWS)
    }

    fn kv_gradient_len(blocking: Blocking, columns: usize) -> usize {
        RoundedGradient::<U>::lens(blocking, columns).iter().sum()
    }

    #[inline(always)]
    fn enter(self) -> impl Sized {
        self.0.enter()
    }

    #[inline(always)]
    fn load(self, simd: S, tile: &TileRows, TileBuffers { rows, lanes }: TileBuffers) {
        let (rests, lanes) = lanes.split_at_mut(WIDTH);
        for (rest, row) in rests.iter_mut().zip(&tile.lanes) {
            let fraction = row.map_or(0, |row| row.factor.to_bits() & !SIGN_AND_EXPONENT);
            *rest = f32::from_bits(1f32.to_bits() | fraction);
        }
        pack(simd, tile, |value| value, rows);
        transpose(simd, rows, WIDTH, padded_pairs(tile.columns), lanes);
    }

    #[inline(always)]
    fn rows<'a>(
        self,
        _: S,
        array: HeadArray<'a>,
        chunk: Interval<Packed>,
        scratch: &'a mut [f32],
    ) -> Rows<'a> {
        let (source, columns, stride) = (array.bits(), array.columns, padded_pairs(array.columns));
        let copies = bytemuck::cast_slice_mut::<_, [u16; WIDTH]>(scratch);
        for (key, copy) in (chunk.start()..chunk.end()).zip(copies.chunks_exact_mut(stride / LANES))
        {
            let (whole, rest) = source(key).as_chunks::<WIDTH>();
            copy.iter_mut().zip(whole).for_each(|(copy, run)| *copy = *run);
            if let Some(last) = copy.get_mut(whole.len()) {
                *last = [0; WIDTH];
                last[..rest.len()].copy_from_slice(rest);
            }
        }
        Rows { first: chunk.start(), columns, pairs: PairRows { pairs: scratch, stride } }
    }

    #[inline(always)]
    fn columns<'a>(
        self,
        simd: S,
        array: HeadArray<'a>,
        chunk: Interval<Packed>,
        scratch: &'a mut [f32],
    ) -> Columns<'a> {
        let (source, columns, first) = (array.bits(), array.columns, chunk.start() & !1);
        let (keys, stride) = (chunk.end() - first, Self::key_pairs::<S>(chunk.end() - first));
        let [weights, transposed, by_key] =
            carve(scratch, [WIDTH, columns + SPARE_ROWS, columns].map(|rows| rows * stride));
        let (filled, padding) = by_key.split_at_mut(keys.div_ceil(2) * columns);
        // A key beyond either end of the chunk has no weight, so its partner may stand in for it.
        let row = |key: usize| source(key.clamp(chunk.start(), chunk.end() - 1));
        for (out, key) in filled.chunks_exact_mut(columns).zip((first..).step_by(2)) {
            interleave(row(key), row(key + 1), out);
        }
        padding.fill(0.0);
        let non_finite = make_finite(filled).then_some(array);
        transpose(simd, by_key, stride, columns, transposed);
        Columns { first, pairs: PairRows { pairs: transposed, stride }, non_finite, weights }
    }

    #[inline(always)]
    fn kv_gradient<'a>(
        self,
        blocking: Blocking,
        columns: usize,
        scratch: &'a mut [f32],
    ) -> Self::KvGradient<'a> {
        RoundedGradient::new(self.0, blocking, columns, scratch)
    }

    #[inline(always)]
    fn multiply(
        self,
        simd: S,
        chunk: &Rows,
        keys: Interval<Packed>,
        tile: &[f32],
        out: &mut [f32],
        prefetcher: &mut BlockPrefetcher,
    ) {
        let (rests, out) = (load(simd, tile), out.as_chunks_mut::<WIDTH>().0);
        let depth = chunk.columns.div_ceil(2).next_multiple_of(U::DEPTH);
        self.0.multiply(
            simd,
            chunk.pairs.skip(keys.start() - chunk.first, 0),
            keys.len(),
            &tile[WIDTH..][..depth * WIDTH],
            #[inline(always)]
            move |key, sums| {
                if key % <Self as Products<S>>::ROWS == 0 {
                    prefetcher.advance(simd);
                }
                store::<S>(math::times::<S>(sums, rests), &mut out[key]);
            },
        );
    }

    #[inline(always)]
    fn add_weighted(
        self,
        simd: S,
        mask: &TileMask,
        chunk: &mut Columns,
        weights: &[f32],
        blend: Blend<S>,
        sums: &mut [f32],
    ) {
        let (skipped, weights) = (mask.keys.start() - chunk.first, weights.as_chunks::<WIDTH>().0);
        let depth = (skipped % 2 + weights.len()).div_ceil(2).next_multiple_of(U::DEPTH);
        let rounded = &mut chunk.weights[..depth * WIDTH];
        apart(
            simd,
            #[inline(always)]
            || round_weights(simd, weights, skipped % 2, rounded.as_chunks_mut().0),
        );
        let sums = sums.as_chunks_mut::<WIDTH>().0;
        let (columns, out) = (sums.len(), &mut *sums);
        self.0.multiply(
            simd,
            chunk.pairs.skip(0, skipped / 2),
            columns,
            rounded,
            #[inline(always)]
            move |column, terms| blend.apply(simd, terms, &mut out[column]),
        );
        if let Some(array) = chunk.non_finite {
            add_non_finite(simd, mask, array, weights, sums);
        }
    }

    #[inline(always)]
    fn dots(self, simd: S, rows: &TileRows, tile: &[f32], scratch: TileBuffers) -> Lanes<S> {
        let depth = rows.columns.div_ceil(2).next_multiple_of(U::DEPTH);
        let mut dots = [0.0; WIDTH];
        // The rows may be f32. Two bf16 parts hold 16 of their 24 bits, and all of a row that is bf16.
        for is_rest in [false, true] {
            let part = |value: f32| {
                let high = f32::from_bits(value.to_bits() & 0xffff_0000);
                if is_rest { value - high } else { high }
            };
            pack(simd, rows, part, scratch.rows);
            self.0.multiply(
                simd,
                PairRows { pairs: scratch.rows, stride: padded_pairs(rows.columns) },
                WIDTH,
                &tile[WIDTH..][..depth * WIDTH],
                #[inline(always)]
                |lane, sums| {
                    let mut row = [0.0; WIDTH];
                    store::<S>(sums, &mut row);
                    dots[lane] += row[lane];
                },
            );
        }
        math::times::<S>(load(simd, &dots), load(simd, tile))
    }
}

/// Rounds `weights`, which follow so many `zeros` (0 or 1), to pairs of keys. Zeros fill the rest.
#[inline(always)]
fn round_weights<S: PairSimd>(
    simd: S,
    weights: &[[f32; WIDTH]],
    zeros: usize,
    out: &mut [[f32; WIDTH]],
) {
    #[inline(always)]
    fn pair<S: PairSimd>(simd: S, low: &[f32], high: &[f32], out: &mut [f32]) {
        let (mut low, high) = (load(simd, low), load(simd, high));
        for i in 0..VECTORS {
            low[i] = simd.round_pairs(low[i], high[i]);
        }
        store::<S>(low, out);
    }
    const NONE: &[f32; WIDTH] = &[0.0; WIDTH];
    let ((leading, weights), (first, out)) = (weights.split_at(zeros), out.split_at_mut(zeros));
    if let ([high], [out]) = (leading, first) {
        pair(simd, NONE, high, out);
    }
    let (pairs, odd) = weights.as_chunks::<2>();
    let (out, padding) = out.split_at_mut(pairs.len());
    for ([low, high], out) in pairs.iter().zip(out) {
        pair(simd, low, high, out);
    }
    for out in &mut *padding {
        store::<S>(splat(simd, 0.0), out);
    }
    if let ([low], [out, ..]) = (odd, padding) {
        pair(simd, low, NONE, out);
    }
}

/// Adds the terms that [`Columns`] leaves out, in the lanes that see their keys.
#[cold]
fn add_non_finite<S: PairSimd>(
    simd: S,
    mask: &TileMask,
    array: HeadArray,
    weights: &[[f32; WIDTH]],
    sums: &mut [[f32; WIDTH]],
) {
    for (index, weights) in weights.iter().enumerate() {
        let (mut seen, row) = ([1.0; WIDTH], array.bits()(mask.keys.start() + index));
        mask.hide_key(simd, index, &mut seen, 0.0);
        for (sums, &bits) in sums.iter_mut().zip(row) {
            let value = half::bf16::from_bits(bits).to_f32();
            for lane in (0..WIDTH).filter(|&lane| !value.is_finite() && seen[lane] != 0.0) {
                sums[lane] += weights[lane] * value;
            }
        }
    }
}
