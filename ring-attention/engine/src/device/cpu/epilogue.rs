//! Writes the tiles of a Q block to their rows of a result.

use std::ops::Range;

use super::{
    floats,
    isa::width,
    shared_rows::{ClaimedRows, SharedRows},
    simd::Simd,
    tile::QueryTiles,
    transpose::transpose,
};
use crate::{device::ViewMut, error::Result, spec::Precision};

/// An output array of `[batch, heads, queries, columns]`. It hands out an [`Epilogue`] for each Q
/// block, in rising order, so that threads can write their own rows at the same time.
pub(super) struct Target<'a> {
    rows: SharedRows<'a>,
    precision: Precision,
}

/// The rows of one Q block that are still to be written.
pub(super) struct Epilogue<'a> {
    rows: ClaimedRows<'a>,
    precision: Precision,
}

impl<'a> Target<'a> {
    pub(super) fn new(view: ViewMut<'a>, tiling: &QueryTiles) -> Result<Self> {
        let precision = Precision::of("an output", view.dtype())?;
        Ok(Self { rows: SharedRows::new(view, tiling.heads_per_kv)?, precision })
    }

    /// Claims the rows of some `tiles` of a K/V head, which is numbered through the whole batch.
    pub(super) fn epilogue(
        &mut self,
        tiling: &QueryTiles,
        kv_head: usize,
        tiles: Range<usize>,
    ) -> Epilogue<'a> {
        let before = (kv_head * tiling.all_rows + tiling.first) * tiling.heads_per_kv;
        let first = before + tiles.start * tiling.width;
        let rows = self.rows.claim(first..first + tiling.count(tiles));
        Epilogue { rows, precision: self.precision }
    }
}

impl Epilogue<'_> {
    /// Rounds and writes the next row.
    pub(super) fn write_row(&mut self, values: &[f32]) {
        self.rows.write(1, |bytes| floats::narrow(values, self.precision, bytes));
    }

    /// Transposes the next tile from `lanes[column][lane]` to rows, rounds them and writes them.
    /// `scratch` must be at least as long as `lanes`.
    #[inline(always)]
    pub(super) fn write<S: Simd>(&mut self, simd: S, lanes: &[f32], scratch: &mut [f32]) {
        let (columns, precision) = (self.rows.row_type().columns, self.precision);
        transpose(simd, lanes, columns, width::<S>(), scratch);
        let mut rows = scratch.chunks_exact(columns);
        self.rows.write(
            width::<S>(),
            #[inline(always)]
            |bytes| floats::narrow(rows.next().unwrap_or_default(), precision, bytes),
        );
    }
}
