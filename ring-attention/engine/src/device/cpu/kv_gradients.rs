//! The products of the backward pass that sum over queries.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::{
    blocking::Blocking,
    isa::width,
    math::{self, Blend},
    simd::Simd,
};

/// dK from dS and Q, or dV from P and dO.
pub(super) struct KvGradient<'a> {
    pub(super) blocking: Blocking,
    pub(super) columns: usize,
    /// A band's rows of Q or dO, as `[panel][tile][lane][column within the panel]`.
    pub(super) panels: &'a mut [f32],
    /// A chunk's sums, as `[panel][key][column within the panel]`.
    pub(super) partial: &'a mut [f32],
    pub(super) sums: &'a mut [f32],
}

impl KvGradient<'_> {
    /// Takes a tile's rows.
    #[inline(always)]
    pub(super) fn load<S: Simd>(&mut self, index: usize, rows: &[f32]) {
        let (width, band) = (width::<S>(), self.blocking.tiles_per_block);
        for (lane, row) in rows.chunks_exact(self.columns).take(width).enumerate() {
            for (panel, columns) in row.chunks(width).enumerate() {
                let out = &mut self.panels[((panel * band + index) * width + lane) * width..];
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

    /// Adds the product for some `tiles` of the band and some `rows` of the chunk.
    #[inline(always)]
    pub(super) fn multiply<S: Simd, const ROWS: usize>(
        &mut self,
        simd: S,
        weights: &[f32],
        tiles: Range<usize>,
        rows: Range<usize>,
    ) {
        let (width, Blocking { chunk, tiles_per_block: band }) = (width::<S>(), self.blocking);
        let panels = self.panels.chunks_exact(band * width * width);
        for (panel, partial) in panels.zip(self.partial.chunks_exact_mut(chunk * width)) {
            let panel = &panel[tiles.start * width * width..tiles.end * width * width];
            let partial = &mut partial[rows.start * width..rows.end * width];
            math::multiply_across::<S, ROWS>(
                simd,
                (&weights[rows.start * width..], chunk * width),
                panel,
                partial,
            );
        }
    }

    /// The cell's sums for some `rows`.
    #[inline(always)]
    pub(super) fn bytes(&self, rows: &Range<usize>) -> &[u8] {
        bytemuck::cast_slice(&self.sums[rows.start * self.columns..rows.end * self.columns])
    }

    /// Moves the chunk's sums to the cell's `rows`.
    #[inline(always)]
    pub(super) fn flush<S: Simd>(&mut self, simd: S, rows: Range<usize>) {
        let (width, columns) = (width::<S>(), self.columns);
        let sums = &mut self.sums[rows.start * columns..rows.end * columns];
        for (key, row) in sums.chunks_exact_mut(columns).enumerate() {
            let partials = self.partial[key * width..].chunks_mut(self.blocking.chunk * width);
            for (sums, partial) in row.chunks_mut(width).zip(partials) {
                if sums.len() == width {
                    Blend::add(simd).apply(simd, math::load(simd, partial), sums);
                } else {
                    sums.iter_mut().zip(&*partial).for_each(|(sum, term)| *sum += term);
                }
                math::store::<S>(math::splat(simd, 0.0), partial);
            }
        }
    }
}
