//! dK and dV in f32. These products sum over queries, so a head's columns are in the lanes.

use std::ops::Range;

use super::traits::KvGradient;
use crate::device::cpu::{
    blocking::{Blocking, TILES_PER_GROUP},
    isa::width,
    math,
    simd::Simd,
    tile::TileBuffers,
    workers::carve,
};

pub(in crate::device::cpu) struct WidenedGradient<'a, const ROWS: usize> {
    blocking: Blocking,
    columns: usize,
    /// A Q block's rows of Q or dO, as `[panel][tile][lane][column within the panel]`. A panel is
    /// as many columns as a tile has lanes.
    panels: &'a mut [f32],
    /// dS or P, as `[tile of the group][key][lane]`.
    weights: &'a mut [f32],
    /// What the Q block adds for the current key chunk, as `[panel][key][column within the panel]`.
    chunk_sums: &'a mut [f32],
}

impl<'a, const ROWS: usize> WidenedGradient<'a, ROWS> {
    pub(super) fn lens<S: Simd>(blocking: Blocking, columns: usize) -> [usize; 3] {
        let (Blocking { keys_per_chunk, tiles_per_block }, width) = (blocking, width::<S>());
        let padded = columns.next_multiple_of(width);
        [
            tiles_per_block * width * padded,
            TILES_PER_GROUP * keys_per_chunk * width,
            keys_per_chunk * padded,
        ]
    }

    #[inline(always)]
    pub(super) fn new<S: Simd>(blocking: Blocking, columns: usize, scratch: &'a mut [f32]) -> Self {
        let [panels, weights, chunk_sums] = carve(scratch, Self::lens::<S>(blocking, columns));
        chunk_sums.fill(0.0);
        Self { blocking, columns, panels, weights, chunk_sums }
    }

    #[inline(always)]
    fn place<S: Simd>(&self, tile: usize, keys: Range<usize>) -> Range<usize> {
        let first = tile % TILES_PER_GROUP * self.blocking.keys_per_chunk;
        (first + keys.start) * width::<S>()..(first + keys.end) * width::<S>()
    }
}

impl<'a, S: Simd, const ROWS: usize> KvGradient<'a, S> for WidenedGradient<'a, ROWS> {
    #[inline(always)]
    fn load(&mut self, _: S, tile: usize, TileBuffers { rows, .. }: TileBuffers) {
        let (width, tiles_per_block) = (width::<S>(), self.blocking.tiles_per_block);
        for (lane, row) in rows.chunks_exact(self.columns).take(width).enumerate() {
            for (panel, columns) in row.chunks(width).enumerate() {
                let out =
                    &mut self.panels[((panel * tiles_per_block + tile) * width + lane) * width..];
                match columns.get(..width) {
                    Some(columns) => out[..width].copy_from_slice(columns),
                    None => {
                        out[..width].fill(0.0);
                        out[..columns.len()].copy_from_slice(columns);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn weights(&mut self, tile: usize, keys: Range<usize>) -> &mut [f32] {
        let place = self.place::<S>(tile, keys);
        &mut self.weights[place]
    }

    #[inline(always)]
    fn keep(&mut self, _: S, _: usize, _: Range<usize>) {}

    #[inline(always)]
    fn clear(&mut self, tile: usize, keys: Range<usize>) {
        let place = self.place::<S>(tile, keys);
        self.weights[place].fill(0.0);
    }

    #[inline(always)]
    fn multiply(&mut self, simd: S, tiles: Range<usize>, keys: Range<usize>, _: &mut [f32]) {
        let (width, Blocking { keys_per_chunk, tiles_per_block }) = (width::<S>(), self.blocking);
        let weights = &self.weights[self.place::<S>(tiles.start, keys.clone()).start..];
        let panels = self.panels.chunks_exact(tiles_per_block * width * width);
        for (panel, chunk_sums) in
            panels.zip(self.chunk_sums.chunks_exact_mut(keys_per_chunk * width))
        {
            let panel = &panel[tiles.start * width * width..tiles.end * width * width];
            let sums = &mut chunk_sums[keys.start * width..keys.end * width];
            math::multiply_across::<S, ROWS>(simd, weights, keys_per_chunk * width, panel, sums);
        }
    }

    #[inline(always)]
    fn flush(&mut self, simd: S, sums: &mut [f32]) {
        let width = width::<S>();
        for (key, row) in sums.chunks_exact_mut(self.columns).enumerate() {
            let by_panel =
                self.chunk_sums[key * width..].chunks_mut(self.blocking.keys_per_chunk * width);
            for (sums, chunk_sums) in row.chunks_mut(width).zip(by_panel) {
                math::add::<S>(simd, math::load(simd, chunk_sums), sums);
                math::store::<S>(math::splat(simd, 0.0), chunk_sums);
            }
        }
    }
}
