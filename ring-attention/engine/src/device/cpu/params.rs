//! A call's arguments and a block's keys, as the CPU's kernels read them.

use std::ops::Range;

use super::{
    arithmetic::Arithmetic,
    floats::{FloatView, Floats},
    head_array::{Elements, HeadArray},
    prefetch::Region,
    tile::QueryTiles,
};
use crate::{
    device::{HeadRows, KvBlock, Params, ScoreTables},
    error::Result,
    spec::{Dimensions, Interval, Kv, Packed},
};

/// What the forward and the backward pass have in common.
#[derive(Clone, Copy)]
pub(super) struct CpuParams<'a> {
    /// The arguments in the form that every device receives.
    pub(super) given: Params<'a, [u8]>,
    pub(super) arithmetic: Arithmetic,
    /// Whether the decode kernel may multiply int8 rows in integers.
    pub(super) has_integers: bool,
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
            has_integers: false,
            dims: given.dims,
            options: given.scores,
            tiling: QueryTiles::new(&given.dims, 0..given.dims.queries, arithmetic.width()),
            q: FloatView::new(given.q)?,
            bias: bias.map(|bias| bias.elements),
            given,
        })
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
    ) -> Result<impl Iterator<Item = Self> + Clone + use<'a>> {
        let whole =
            block.arrays.as_ref().zip(params.dims.kv_columns()).try_map(|(rows, columns)| {
                Ok(HeadArray {
                    elements: Elements::new(rows.memory, &params.given)?,
                    columns,
                    stride: rows.stride,
                    ..HeadArray::EMPTY
                })
            })?;
        Ok(kv_heads.clone().zip(&block.heads).map(move |(kv_head, head_rows)| {
            let from = |(array, start): (HeadArray<'a>, usize)| HeadArray {
                elements: array.elements.skip(start),
                pages: head_rows.pages,
                ..array
            };
            Self { params, kv_head, head_rows, arrays: whole.zip(head_rows.starts).map(from) }
        }))
    }

    /// Whether other data, such as other heads, lies between its rows.
    pub(super) fn is_strided(&self) -> bool {
        self.arrays.into_iter().any(|array| array.is_strided())
    }

    /// The memory that holds the keys and the values of `rows`, for prefetching.
    #[inline(always)]
    pub(super) fn regions(&self, rows: Interval<Packed>) -> Kv<Region> {
        Kv { k: self.arrays.k.region(rows), v: self.arrays.v.region(rows) }
    }
}
