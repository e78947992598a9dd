//! The products of the backward pass that sum over queries.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use fearless_simd::Simd;

use super::{isa::width, math};

/// Tiles that share each chunk of keys.
pub(super) const BAND: usize = 16;
/// Keys per chunk.
pub(super) const CHUNK: usize = 96;

/// dK from dS and Q, or dV from P and dO.
pub(super) struct Across<'a> {
    pub(super) columns: usize,
    /// A band's rows of Q or dO, as `[panel][tile][lane][column within the panel]`.
    pub(super) panels: &'a mut [f32],
    /// A chunk's sums, as `[panel][key][column within the panel]`.
    pub(super) partial: &'a mut [f32],
    pub(super) sums: &'a mut [f32],
}

impl Across<'_> {
    /// Takes a tile's rows, from their transpose.
    #[inline(always)]
    pub(super) fn load<S: Simd>(&mut self, index: usize, transposed: &[f32]) {
        let width = width::<S>();
        for (panel, columns) in transposed.chunks(width * width).enumerate() {
            let panel = &mut self.panels[(panel * BAND + index) * width * width..][..width * width];
            panel.fill(0.0);
            for (column, lanes) in columns.chunks_exact(width).enumerate() {
                for lane in 0..width {
                    panel[lane * width + column] = lanes[lane];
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
        let width = width::<S>();
        let panels = self.panels.chunks_exact(BAND * width * width);
        for (panel, partial) in panels.zip(self.partial.chunks_exact_mut(CHUNK * width)) {
            let panel = &panel[tiles.start * width * width..tiles.end * width * width];
            let partial = &mut partial[rows.start * width..rows.end * width];
            math::multiply_across::<S, ROWS>(
                simd,
                (&weights[rows.start * width..], CHUNK * width),
                panel,
                partial,
            );
        }
    }

    /// Moves the chunk's sums to the cell's `rows`.
    #[inline(always)]
    pub(super) fn flush<S: Simd>(&mut self, rows: Range<usize>) {
        let width = width::<S>();
        let sums = &mut self.sums[rows.start * self.columns..rows.end * self.columns];
        for (key, row) in sums.chunks_exact_mut(self.columns).enumerate() {
            for (panel, sums) in row.chunks_mut(width).enumerate() {
                let partial = &mut self.partial[(panel * CHUNK + key) * width..][..width];
                if let Some(sums) = sums.get_mut(..width) {
                    (0..width).for_each(|column| sums[column] += partial[column]);
                } else {
                    sums.iter_mut().zip(&*partial).for_each(|(sum, term)| *sum += term);
                }
                partial.fill(0.0);
            }
        }
    }
}
