//! The products of the backward pass that sum over queries: dK and dV.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::{
    blocking::Blocking,
    isa::width,
    math::{self, Blend},
    simd::Simd,
};

/// Accumulates dK from dS and Q, or dV from P and dO.
pub(super) struct KvGradient<'a> {
    pub(super) blocking: Blocking,
    pub(super) columns: usize,
    /// A Q block's rows of Q or dO, as `[panel][tile][lane][column within the panel]`. A panel is
    /// as many columns as a tile has lanes.
    pub(super) panels: &'a mut [f32],
    /// What the Q block adds for the current key chunk, as `[panel][key][column within the panel]`.
    pub(super) chunk_sums: &'a mut [f32],
    /// The gradient of the (Q, KV) block's keys or values, as `[key][column]`.
    pub(super) sums: &'a mut [f32],
}

impl KvGradient<'_> {
    /// Copies the `rows` of the Q block's `index`th tile into the panels.
    #[inline(always)]
    pub(super) fn load<S: Simd>(&mut self, index: usize, rows: &[f32]) {
        let (width, tiles_per_block) = (width::<S>(), self.blocking.tiles_per_block);
        for (lane, row) in rows.chunks_exact(self.columns).take(width).enumerate() {
            for (panel, columns) in row.chunks(width).enumerate() {
                let out =
                    &mut self.panels[((panel * tiles_per_block + index) * width + lane) * width..];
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

    /// Adds the terms of some `tiles` of the Q block to some `rows` of the key chunk. `weights`
    /// holds dS or P for those tiles.
    #[inline(always)]
    pub(super) fn multiply<S: Simd, const ROWS: usize>(
        &mut self,
        simd: S,
        weights: &[f32],
        tiles: Range<usize>,
        rows: Range<usize>,
    ) {
        let (width, Blocking { keys_per_chunk, tiles_per_block }) = (width::<S>(), self.blocking);
        let panels = self.panels.chunks_exact(tiles_per_block * width * width);
        for (panel, chunk_sums) in
            panels.zip(self.chunk_sums.chunks_exact_mut(keys_per_chunk * width))
        {
            let panel = &panel[tiles.start * width * width..tiles.end * width * width];
            let chunk_sums = &mut chunk_sums[rows.start * width..rows.end * width];
            math::multiply_across::<S, ROWS>(
                simd,
                &weights[rows.start * width..],
                keys_per_chunk * width,
                panel,
                chunk_sums,
            );
        }
    }

    /// The memory of some `rows` of the gradient, for prefetching.
    #[inline(always)]
    pub(super) fn bytes(&self, rows: &Range<usize>) -> &[u8] {
        bytemuck::cast_slice(&self.sums[rows.start * self.columns..rows.end * self.columns])
    }

    /// Adds the key chunk's sums to these `rows` of the gradient, and clears them for the next
    /// chunk.
    #[inline(always)]
    pub(super) fn flush<S: Simd>(&mut self, simd: S, rows: Range<usize>) {
        let (width, columns) = (width::<S>(), self.columns);
        let sums = &mut self.sums[rows.start * columns..rows.end * columns];
        for (key, row) in sums.chunks_exact_mut(columns).enumerate() {
            let by_panel =
                self.chunk_sums[key * width..].chunks_mut(self.blocking.keys_per_chunk * width);
            for (sums, chunk_sums) in row.chunks_mut(width).zip(by_panel) {
                if sums.len() == width {
                    Blend::add(simd).apply(simd, math::load(simd, chunk_sums), sums);
                } else {
                    sums.iter_mut().zip(&*chunk_sums).for_each(|(sum, term)| *sum += term);
                }
                math::store::<S>(math::splat(simd, 0.0), chunk_sums);
            }
        }
    }
}
