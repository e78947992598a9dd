//! Where the tiles of a band leave their rows of a result.

use std::ops::Range;

use super::{floats, isa::width, simd::Simd, tile::Tiling, transpose::transpose};
use crate::kernel::Precision;

/// A `[batch, heads, queries, columns]` result.
pub(super) struct Target<'a> {
    pub(super) bytes: &'a mut [u8],
    pub(super) precision: Precision,
    pub(super) columns: usize,
}

/// The rows that are still to be written, for each query head of a unit.
pub(super) struct Outlet<'a> {
    heads: Vec<&'a mut [u8]>,
    precision: Precision,
    columns: usize,
}

impl<'a> Target<'a> {
    /// An outlet for each of some units.
    pub(super) fn units(
        self,
        tiling: &Tiling,
        units: Range<usize>,
    ) -> impl Iterator<Item = Outlet<'a>> + use<'a> {
        let (Self { bytes, precision, columns }, group) = (self, tiling.group);
        let head = tiling.rows * columns * precision.element().size();
        let mut heads = bytes.chunks_mut(head.max(1)).skip(units.start * group);
        units.map(move |_| Outlet {
            heads: heads.by_ref().take(group).collect(),
            precision,
            columns,
        })
    }
}

impl Outlet<'_> {
    fn row_bytes(&self) -> usize {
        self.columns * self.precision.element().size()
    }

    /// Hands over the rows of `tiles`, which are the first that are left.
    pub(super) fn split(&mut self, tiling: &Tiling, tiles: Range<usize>) -> Self {
        let row_bytes = self.row_bytes();
        let heads = self.heads.iter_mut().enumerate().filter_map(|(head, rows)| {
            let [start, end] = [tiles.start, tiles.end].map(|tile| tiling.rows_before(tile, head));
            rows.split_off_mut(..(end - start) * row_bytes)
        });
        Self { heads: heads.collect(), ..*self }
    }

    /// Writes the next tile, from `lanes[column][lane]`. `scratch` has room for as many values.
    #[inline(always)]
    pub(super) fn write<S: Simd>(
        &mut self,
        simd: S,
        (tiling, tile): (&Tiling, usize),
        lanes: &[f32],
        scratch: &mut [f32],
    ) {
        let row_bytes = self.row_bytes();
        transpose(simd, lanes, [self.columns, width::<S>()], scratch);
        let rows = scratch.chunks_exact(self.columns);
        for ((head, _), row) in tiling.lanes(tile..tile + 1).zip(rows) {
            let bytes;
            (bytes, self.heads[head]) =
                std::mem::take(&mut self.heads[head]).split_at_mut(row_bytes);
            floats::narrow(row, self.precision, bytes);
        }
    }
}
