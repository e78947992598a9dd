//! Where the tiles of a band leave their rows of a result.

use std::{ops::Range, slice::ChunksMut};

use super::{floats, isa::width, simd::Simd, tile::Tiling, transpose::transpose};
use crate::kernel::RowType;

/// The rows that are still to be written, for each query head of a unit.
pub(super) struct Outlet<'a> {
    heads: Vec<&'a mut [u8]>,
    of: RowType,
}

/// The rows of a `[batch, heads, queries, columns]` result, which are handed out a unit at a time.
pub(super) struct Target<'a> {
    heads: ChunksMut<'a, u8>,
    group: usize,
    of: RowType,
}

impl<'a> Target<'a> {
    pub(super) fn new(
        bytes: &'a mut [u8],
        of: RowType,
        tiling: &Tiling,
        first_unit: usize,
    ) -> Self {
        let head = tiling.rows * of.columns * of.precision.element().size();
        let heads = bytes[first_unit * tiling.group * head..].chunks_mut(head.max(1));
        Self { heads, group: tiling.group, of }
    }

    pub(super) fn next_unit(&mut self) -> Outlet<'a> {
        Outlet { heads: self.heads.by_ref().take(self.group).collect(), of: self.of }
    }
}

impl Outlet<'_> {
    fn row_bytes(&self) -> usize {
        self.of.columns * self.of.precision.element().size()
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
        transpose(simd, lanes, [self.of.columns, width::<S>()], scratch);
        // With one head, the tile's rows lie together.
        let (count, columns) = (tiling.count(tile..tile + 1), self.of.columns);
        let run = if self.heads.len() == 1 { count } else { 1 };
        let runs = scratch[..count * columns].chunks_exact(run * columns);
        for ((head, _), values) in tiling.lanes(tile..tile + 1).zip(runs) {
            let bytes;
            (bytes, self.heads[head]) =
                std::mem::take(&mut self.heads[head]).split_at_mut(run * row_bytes);
            floats::narrow(values, self.of.precision, bytes);
        }
    }
}
