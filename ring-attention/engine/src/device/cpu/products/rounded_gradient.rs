//! dK and dV on a matrix unit. These products sum over queries, so a head's columns are in the lanes.

use std::ops::Range;

use super::{
    pairs::{interleave, padded_pairs},
    traits::KvGradient,
};
use crate::device::cpu::{
    blocking::{Blocking, TILES_PER_GROUP},
    math::{self, load},
    simd::{PairSimd, Vector},
    tile::TileBuffers,
    unit::{LANES, MatrixUnit, PairRows, SPARE_ROWS, WIDTH},
    workers::carve,
};

/// The pairs of queries in a group.
const STRIDE: usize = TILES_PER_GROUP * LANES;

pub(in crate::device::cpu) struct RoundedGradient<'a, U> {
    unit: U,
    tiles_per_block: usize,
    columns: usize,
    /// A Q block's rows of Q or dO, as `[panel][tile][pair of lanes][column within the panel]`. A
    /// panel is as many columns as a tile has lanes.
    panels: &'a mut [f32],
    /// What those rows lack of their factors, as `[tile][lane]`. The weights are multiplied by it.
    rests: &'a mut [f32],
    /// One tile's dS or P, as `[key][lane]`.
    weights: &'a mut [f32],
    /// Those of the group, as `[key][tile][pair of lanes]`.
    rounded: &'a mut [f32],
}

impl<'a, U> RoundedGradient<'a, U> {
    pub(super) fn lens(blocking: Blocking, columns: usize) -> [usize; 4] {
        let Blocking { keys_per_chunk, tiles_per_block } = blocking;
        [
            tiles_per_block * LANES * columns.next_multiple_of(WIDTH),
            tiles_per_block * WIDTH,
            keys_per_chunk * WIDTH,
            (keys_per_chunk + SPARE_ROWS) * STRIDE,
        ]
    }

    #[inline(always)]
    pub(super) fn new(unit: U, blocking: Blocking, columns: usize, scratch: &'a mut [f32]) -> Self {
        let [panels, rests, weights, rounded] = carve(scratch, Self::lens(blocking, columns));
        let tiles_per_block = blocking.tiles_per_block;
        Self { unit, tiles_per_block, columns, panels, rests, weights, rounded }
    }
}

/// A tile's pairs of lanes, for each of some `keys`.
#[inline(always)]
fn places(
    rounded: &mut [f32],
    tile: usize,
    keys: Range<usize>,
) -> impl Iterator<Item = &mut [f32]> {
    let rows = rounded.as_chunks_mut::<STRIDE>().0[keys].iter_mut();
    rows.map(move |row| &mut row[tile % TILES_PER_GROUP * LANES..][..LANES])
}

impl<'a, S: PairSimd, U: MatrixUnit<S>> KvGradient<'a, S> for RoundedGradient<'a, U> {
    #[inline(always)]
    fn load(&mut self, _: S, tile: usize, TileBuffers { rows, lanes }: TileBuffers) {
        self.rests[tile * WIDTH..][..WIDTH].copy_from_slice(&lanes[..WIDTH]);
        let (rows, len): (&[u16], _) = (bytemuck::cast_slice(rows), 2 * padded_pairs(self.columns));
        let panels = self.panels.as_chunks_mut::<WIDTH>().0;
        for (index, panel) in panels.chunks_exact_mut(self.tiles_per_block * LANES).enumerate() {
            for (pair, out) in panel[tile * LANES..][..LANES].iter_mut().enumerate() {
                let low = &rows[2 * pair * len + index * WIDTH..];
                interleave(low, &low[len..], out);
            }
        }
    }

    #[inline(always)]
    fn weights(&mut self, _: usize, keys: Range<usize>) -> &mut [f32] {
        &mut self.weights[..keys.len() * WIDTH]
    }

    #[inline(always)]
    fn keep(&mut self, simd: S, tile: usize, keys: Range<usize>) {
        let rests = load(simd, &self.rests[tile * WIDTH..]);
        for (out, row) in places(self.rounded, tile, keys).zip(self.weights.chunks_exact(WIDTH)) {
            let [low, high] = math::times::<S>(load(simd, row), rests);
            simd.round(low, high).store_slice(out);
        }
    }

    #[inline(always)]
    fn clear(&mut self, tile: usize, keys: Range<usize>) {
        places(self.rounded, tile, keys).for_each(|pairs| pairs.fill(0.0));
    }

    #[inline(always)]
    fn multiply(&mut self, simd: S, tiles: Range<usize>, keys: Range<usize>, sums: &mut [f32]) {
        let weights = PairRows { pairs: self.rounded, stride: STRIDE };
        let weights = weights.skip(keys.start, tiles.start % TILES_PER_GROUP * LANES);
        let (columns, tile_len) = (self.columns, LANES * WIDTH);
        let panels = self.panels.chunks_exact(self.tiles_per_block * tile_len);
        for (panel, first) in panels.zip((0..).step_by(WIDTH)) {
            let (sums, len) =
                (&mut sums[keys.start * columns + first..], WIDTH.min(columns - first));
            self.unit.multiply(
                simd,
                weights,
                keys.len(),
                &panel[tiles.start * tile_len..tiles.end * tile_len],
                #[inline(always)]
                move |key, terms| math::add(simd, terms, &mut sums[key * columns..][..len]),
            );
        }
    }

    #[inline(always)]
    fn flush(&mut self, _: S, _: &mut [f32]) {}
}
