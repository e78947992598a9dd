//! What the forward and the backward pass have in common.

use std::ops::Range;

use burn::tensor::Bytes;

use super::{Cpu, floats::Floats, simd::Simd, tile::Tiling};
use crate::{
    Dimensions, Result,
    interval::{Interval, Packed},
    kernel::{Block, Options, Precision, Rows, Unit},
};

#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(super) dims: Dimensions,
    pub(super) precision: Precision,
    pub(super) tiling: Tiling,
    pub(super) q: Floats<'a>,
    pub(super) options: &'a Options,
    pub(super) bias: Option<Floats<'a>>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(
        cpu: &Cpu,
        dims: Dimensions,
        precision: Precision,
        q: &'a Rows<Bytes>,
        options: &'a Options,
    ) -> Result<Self> {
        let bias =
            options.bias.as_ref().map(|(bias, precision)| Floats::new(&bias.rows, *precision));
        let (tiling, q) = (Tiling::new(&dims, cpu.isa.width()), Floats::new(q, precision)?);
        Ok(Self { dims, precision, tiling, q, options, bias: bias.transpose()? })
    }

    /// The batch entry, head and row of each query in a tile.
    #[inline(always)]
    pub(super) fn queries(&self, unit: usize, tile: usize) -> impl Iterator<Item = [usize; 3]> {
        let (entry, first) =
            (unit / self.dims.kv_heads, unit % self.dims.kv_heads * self.tiling.group);
        self.tiling.lanes(tile..tile + 1).map(move |(head, row)| [entry, first + head, row])
    }
}

/// A unit, and its keys and values in one block.
#[derive(Clone, Copy)]
pub(super) struct Visit<'a> {
    pub(super) call: &'a Call<'a>,
    /// The unit's number in the whole batch.
    pub(super) number: usize,
    pub(super) unit: &'a Unit<'a>,
    pub(super) keys: Floats<'a>,
    pub(super) values: Floats<'a>,
}

impl<'a> Visit<'a> {
    /// One for each unit of a piece.
    pub(super) fn all(
        call: &'a Call<'a>,
        piece: &Range<usize>,
        block: &'a Block<Bytes>,
    ) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let keys = Floats::new(block.keys, call.precision)?;
        let values = Floats::new(block.values, call.precision)?;
        let units = piece.clone().zip(&block.units);
        Ok(units.map(move |(number, unit)| Self { call, number, unit, keys, values }))
    }

    /// Where some of the unit's rows lie among the elements of the keys, and of the values.
    #[inline(always)]
    fn spans(&self, rows: Interval<Packed>) -> [Range<usize>; 2] {
        let (first, dims) = (self.unit.rows.start, &self.call.dims);
        let span = |columns| (first + rows.start()) * columns..(first + rows.end()) * columns;
        [span(dims.head_dim), span(dims.value_dim)]
    }

    /// Some of the unit's keys and their values, as they are stored.
    #[inline(always)]
    pub(super) fn bytes(&self, rows: Interval<Packed>) -> [&'a [u8]; 2] {
        let [keys, values] = self.spans(rows);
        [self.keys.bytes(keys), self.values.bytes(values)]
    }

    /// The same in f32.
    #[inline(always)]
    pub(super) fn widen<'s, S: Simd>(
        &self,
        simd: S,
        rows: Interval<Packed>,
        [for_keys, for_values]: [&'s mut [f32]; 2],
    ) -> [&'s [f32]; 2]
    where
        'a: 's,
    {
        let [keys, values] = self.spans(rows);
        [self.keys.widen(simd, keys, for_keys), self.values.widen(simd, values, for_values)]
    }
}
