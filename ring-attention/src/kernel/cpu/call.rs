//! What the forward and the backward pass have in common.

use std::ops::Range;

use burn::tensor::Bytes;

use super::{
    Cpu,
    floats::{self, Floats},
    tile::Tiling,
    workers::Workers,
};
use crate::{
    Dimensions, Result,
    kernel::{Options, Precision, Rows},
};

/// Rows of a result per task.
const ROWS_PER_TASK: usize = 256;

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

    /// Writes a piece's rows of a `[batch, heads, queries, columns]` result. `make` is given a query's
    /// tile within the piece and its lane, and fills its row.
    pub(super) fn write_rows(
        &self,
        workers: &mut Workers,
        piece: &Range<usize>,
        (result, precision, columns): (&mut [u8], Precision, usize),
        make: impl Fn(usize, usize, &mut [f32]) + Sync,
    ) -> Result<()> {
        let (tiling, row_bytes) = (&self.tiling, columns * precision.element().size());
        let heads = result.chunks_mut((tiling.rows * row_bytes).max(1));
        let heads = heads.skip(piece.start * tiling.group).take(piece.len() * tiling.group);
        let tasks = heads.enumerate().flat_map(|(head, rows)| {
            let parts = rows.chunks_mut(ROWS_PER_TASK * row_bytes).enumerate();
            parts.map(move |(part, rows)| (head, part * ROWS_PER_TASK, rows))
        });
        workers.run(tasks.collect(), columns, |(head, first, rows), values| {
            for (row, bytes) in (first..).zip(rows.chunks_mut(row_bytes)) {
                let (tile, lane) = tiling.locate(head, row);
                make(tile, lane, values);
                floats::narrow(values, precision, bytes);
            }
            Ok(())
        })
    }
}
