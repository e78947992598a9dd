//! A call's arguments and a block's keys, as the CPU's kernels read them.

use std::ops::Range;

use super::{
    arithmetic::Arithmetic,
    floats::{FloatView, Floats},
    prefetch::Region,
    simd::Simd,
    stored::StoredRows,
    tile::QueryTiles,
};
use crate::{
    device::{HeadRows, KvBlock, Params, ScoreTables},
    error::Result,
    spec::{Dimensions, Interval, Kv, Packed},
};

/// What the forward and the backward pass have in common.
pub(super) struct CpuParams<'a> {
    /// The arguments in the form that every device receives.
    pub(super) given: Params<'a, [u8]>,
    pub(super) arithmetic: Arithmetic,
    pub(super) dims: Dimensions,
    pub(super) options: &'a ScoreTables,
    pub(super) tiling: QueryTiles,
    pub(super) q: FloatView<'a>,
    /// The elements of the bias.
    pub(super) bias: Option<Floats<'a>>,
}

impl<'a> CpuParams<'a> {
    pub(super) fn new(given: Params<'a, [u8]>, arithmetic: Arithmetic) -> Result<Self> {
        let bias = given.bias.as_ref().map(|bias| FloatView::new(bias.view)).transpose()?;
        Ok(Self {
            arithmetic,
            dims: given.dims,
            options: given.scores,
            tiling: QueryTiles::new(&given.dims, arithmetic.width()),
            q: FloatView::new(given.q)?,
            bias: bias.map(|bias| bias.elements),
            given,
        })
    }
}

/// A K/V head's keys, or its values, in one block.
#[derive(Clone, Copy)]
pub(super) struct HeadArray<'a> {
    /// The memory from the head's first row onwards.
    pub(super) elements: Floats<'a>,
    pub(super) columns: usize,
    /// The elements from one row to the next.
    pub(super) stride: usize,
}

impl<'a> HeadArray<'a> {
    pub(super) const EMPTY: Self = Self { elements: Floats::F32(&[]), columns: 1, stride: 1 };

    /// The memory that holds `rows`, for prefetching.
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

    /// The bits of its elements, which must be of 16.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub(super) fn bits(&self) -> StoredRows<'a, u16> {
        let elements = bytemuck::try_cast_slice(self.elements.bytes().0).unwrap_or_default();
        StoredRows { elements, columns: self.columns, stride: self.stride }
    }

    /// Returns `rows` as contiguous f32 values. They are borrowed in place if they are stored that
    /// way, and otherwise copied into `scratch`.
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

/// One K/V head's part of a K/V block.
#[derive(Clone, Copy)]
pub(super) struct HeadBlock<'a> {
    pub(super) params: &'a CpuParams<'a>,
    /// The K/V head, numbered through the whole batch.
    pub(super) kv_head: usize,
    /// Which rows of the block are this head's, and which of them each query sees.
    pub(super) head_rows: &'a HeadRows<'a>,
    pub(super) arrays: Kv<HeadArray<'a>>,
}

impl<'a> HeadBlock<'a> {
    /// Splits a K/V block into one part for each of the head chunk's `kv_heads`.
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
        Ok(kv_heads.clone().zip(&block.heads).map(move |(kv_head, head_rows)| {
            let from = |(array, start): (HeadArray<'a>, usize)| HeadArray {
                elements: array.elements.skip(start),
                ..array
            };
            Self { params, kv_head, head_rows, arrays: whole.zip(head_rows.starts).map(from) }
        }))
    }

    /// Whether other data, such as other heads, lies between its rows.
    pub(super) fn is_strided(&self) -> bool {
        self.arrays.into_iter().any(|array| array.stride > array.columns)
    }

    /// The memory that holds the keys and the values of `rows`, for prefetching.
    #[inline(always)]
    pub(super) fn regions(&self, rows: Interval<Packed>) -> Kv<Region> {
        Kv { k: self.arrays.k.region(rows), v: self.arrays.v.region(rows) }
    }
}
