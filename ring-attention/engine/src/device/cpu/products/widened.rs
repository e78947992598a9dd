//! Products in f32, for which 16-bit operands are widened.
#![allow(clippy::needless_range_loop)]

use super::{traits::Products, widened_gradient::WidenedGradient};
use crate::device::cpu::{
    blocking::Blocking,
    head_array::HeadArray,
    isa::{MAX_WIDTH, VECTORS, width},
    mask::TileMask,
    math::{self, Blend, Lanes, Strips, load, splat},
    prefetch::BlockPrefetcher,
    simd::{Simd, Vector},
    tile::{TileBuffers, TileRows},
    transpose::transpose,
};
use crate::spec::{Interval, Packed};

/// `ROWS × VECTORS` sums must fit in the registers.
#[derive(Clone, Copy)]
pub(in crate::device::cpu) struct Widened<const ROWS: usize>;

/// The keys or the values of one key chunk, row by row.
pub(in crate::device::cpu) struct Rows<'a> {
    /// The row of the K/V block at which the chunk starts.
    first: usize,
    columns: usize,
    values: &'a [f32],
}

impl Rows<'_> {
    #[inline(always)]
    fn get(&self, keys: Interval<Packed>) -> &[f32] {
        &self.values[(keys.start() - self.first) * self.columns..][..keys.len() * self.columns]
    }
}

pub(in crate::device::cpu) struct Columns<'a> {
    rows: Rows<'a>,
    strips: Strips<'a>,
}

impl<S: Simd, const ROWS: usize> Products<S> for Widened<ROWS> {
    type Rows<'a> = Rows<'a>;
    type Columns<'a> = Columns<'a>;
    type KvGradient<'a> = WidenedGradient<'a, ROWS>;

    const ROWS: usize = ROWS;

    fn tile_len(columns: usize) -> usize {
        columns * width::<S>()
    }

    fn rows_len(keys: usize, columns: usize) -> usize {
        keys * columns
    }

    fn columns_len(keys: usize, columns: usize) -> usize {
        2 * keys * columns
    }

    fn kv_gradient_len(blocking: Blocking, columns: usize) -> usize {
        WidenedGradient::<ROWS>::lens::<S>(blocking, columns).iter().sum()
    }

    fn enter(self) -> impl Sized {}

    #[inline(always)]
    fn load(self, simd: S, tile: &TileRows, TileBuffers { rows, lanes }: TileBuffers) {
        let columns = tile.columns;
        for (source, out) in tile.lanes[..width::<S>()].iter().zip(rows.chunks_exact_mut(columns)) {
            match *source {
                Some(row) => tile.elements.scale(simd, row.start, row.factor, out),
                None => out.fill(0.0),
            }
        }
        transpose(simd, rows, width::<S>(), columns, lanes);
    }

    #[inline(always)]
    fn rows<'a>(
        self,
        simd: S,
        array: HeadArray<'a>,
        chunk: Interval<Packed>,
        scratch: &'a mut [f32],
    ) -> Rows<'a> {
        let values = array.widen(simd, chunk, scratch);
        Rows { first: chunk.start(), columns: array.columns, values }
    }

    #[inline(always)]
    fn columns<'a>(
        self,
        simd: S,
        array: HeadArray<'a>,
        chunk: Interval<Packed>,
        scratch: &'a mut [f32],
    ) -> Columns<'a> {
        let (strips, wide) = scratch.split_at_mut(scratch.len() / 2);
        let rows = self.rows(simd, array, chunk, wide);
        Columns { strips: Strips::new::<S, ROWS>(simd, rows.values, rows.columns, strips), rows }
    }

    #[inline(always)]
    fn kv_gradient<'a>(
        self,
        blocking: Blocking,
        columns: usize,
        scratch: &'a mut [f32],
    ) -> Self::KvGradient<'a> {
        WidenedGradient::new::<S>(blocking, columns, scratch)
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
        math::multiply::<S, ROWS>(simd, chunk.get(keys), tile, out, prefetcher);
    }

    #[inline(always)]
    fn add_weighted(
        self,
        simd: S,
        mask: &TileMask,
        Columns { rows, strips }: &mut Columns,
        weights: &[f32],
        blend: Blend<S>,
        sums: &mut [f32],
    ) {
        let (columns, values) = (rows.columns, rows.get(mask.keys));
        if mask.zero_hides(|keys| [&values[keys.start * columns..keys.end * columns]]) {
            let skip = mask.keys.start() - rows.first;
            return math::multiply_transposed::<S, ROWS>(simd, *strips, skip, weights, blend, sums);
        }
        // This slower loop masks the rows too.
        for (column, out) in sums.chunks_exact_mut(width::<S>()).enumerate() {
            let mut sum = splat(simd, 0.0);
            for (index, weights) in weights.chunks_exact(width::<S>()).enumerate() {
                let mut value = [values[index * columns + column]; MAX_WIDTH];
                mask.hide_key(simd, index, &mut value, 0.0);
                let (weights, value) = (load(simd, weights), load(simd, &value));
                for i in 0..VECTORS {
                    sum[i] = value[i].mul_add(weights[i], sum[i]);
                }
            }
            blend.apply(simd, sum, out);
        }
    }

    #[inline(always)]
    fn dots(self, simd: S, rows: &TileRows, tile: &[f32], mut scratch: TileBuffers) -> Lanes<S> {
        self.load(simd, rows, scratch.reborrow());
        math::dot(simd, scratch.lanes, tile)
    }
}
