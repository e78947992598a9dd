//! A call's arguments and a block's keys, as the CPU's kernels read them.

use std::ops::Range;

use super::{
    floats::{FloatView, Floats},
    isa::Isa,
    prefetch::Region,
    simd::Simd,
    tile::QueryTiles,
};
use crate::{
    device::{HeadRows, KvBlock, Params, ScoreTables},
    error::Result,
    spec::{Dimensions, Interval, Kv, Packed},
};

/// What the forward and the backward pass have in common.
pub(super) struct CpuParams<'a> {
    pub(super) given: Params<'a, [u8]>,
    pub(super) dims: Dimensions,
    pub(super) options: &'a ScoreTables,
    pub(super) tiling: QueryTiles,
    pub(super) q: FloatView<'a>,
    /// The elements of the bias.
    pub(super) bias: Option<Floats<'a>>,
}

impl<'a> CpuParams<'a> {
    pub(super) fn new(given: Params<'a, [u8]>, isa: Isa) -> Result<Self> {
        let bias = given.bias.as_ref().map(|bias| FloatView::new(bias.view)).transpose()?;
        Ok(Self {
            dims: given.dims,
            options: given.scores,
            tiling: QueryTiles::new(&given.dims, isa.width()),
            q: FloatView::new(given.q)?,
            bias: bias.map(|bias| bias.elements),
            given,
        })
    }
}

/// A K/V head's keys, or its values, in one block.
#[derive(Clone, Copy)]
pub(super) struct HeadArray<'a> {
    /// From its first row on.
    pub(super) elements: Floats<'a>,
    pub(super) columns: usize,
    /// The elements from one row to the next.
    pub(super) stride: usize,
}

impl<'a> HeadArray<'a> {
    pub(super) const EMPTY: Self = Self { elements: Floats::F32(&[]), columns: 1, stride: 1 };

    /// Where some of its `rows` lie.
    #[inline(always)]
    pub(super) fn region(&self, rows: Interval<Packed>) -> Region {
        let (bytes, size) = self.elements.bytes();
        let start = bytes.as_ptr().wrapping_add(rows.start() * self.stride * size);
        Region {
            start,
            rows: rows.len(),
            row_bytes: self.columns * size,
            stride: self.stride * size,
        }
    }

    /// Those rows in f32 with no gaps: where they lie if they are stored so, and else in `scratch`.
    #[inline(always)]
    pub(super) fn widen<'s, S: Simd>(
        &self,
        simd: S,
        rows: Interval<Packed>,
        scratch: &'s mut [f32],
    ) -> &'s [f32]
    where
        'a: 's,
    {
        let Self { elements, columns, stride } = *self;
        if stride == columns {
            return elements.widen(simd, rows.start() * columns..rows.end() * columns, scratch);
        }
        let scratch = &mut scratch[..rows.len() * columns];
        for (row, out) in (rows.start()..).zip(scratch.chunks_exact_mut(columns)) {
            elements.scale(simd, row * stride, 1.0, out);
        }
        scratch
    }
}

/// A K/V head of a batch entry, with its keys and values in one block.
#[derive(Clone, Copy)]
pub(super) struct HeadBlock<'a> {
    pub(super) params: &'a CpuParams<'a>,
    /// The head's number in the whole batch.
    pub(super) number: usize,
    pub(super) unit: &'a HeadRows<'a>,
    pub(super) arrays: Kv<HeadArray<'a>>,
}

impl<'a> HeadBlock<'a> {
    /// One for each of a chunk's `kv_heads`.
    pub(super) fn all(
        params: &'a CpuParams<'a>,
        kv_heads: &Range<usize>,
        block: &'a KvBlock<[u8]>,
    ) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let precision = params.given.precision;
        let whole =
            block.arrays.as_ref().zip(params.dims.kv_columns()).try_map(|(rows, columns)| {
                Ok(HeadArray {
                    elements: Floats::new(rows.memory, precision)?,
                    columns,
                    stride: rows.stride,
                })
            })?;
        Ok(kv_heads.clone().zip(&block.heads).map(move |(number, unit)| {
            let from = |(array, start): (HeadArray<'a>, usize)| HeadArray {
                elements: array.elements.skip(start),
                ..array
            };
            Self { params, number, unit, arrays: whole.zip(unit.starts).map(from) }
        }))
    }

    /// Where some of its keys lie, and their values.
    #[inline(always)]
    pub(super) fn regions(&self, rows: Interval<Packed>) -> [Region; 2] {
        [self.arrays.k.region(rows), self.arrays.v.region(rows)]
    }
}
