//! The one product that a matrix unit is asked for.

use crate::device::cpu::{
    isa::VECTORS,
    math::Lanes,
    simd::{MAX_LEN, PairSimd},
};

/// Lanes in a vector, with any unit.
pub(in crate::device::cpu) const LANES: usize = MAX_LEN;
/// Lanes in a tile.
pub(in crate::device::cpu) const WIDTH: usize = VECTORS * LANES;
/// A unit may read up to a multiple of so many rows of its left operand. Their values do not matter.
pub(in crate::device::cpu) const SPARE_ROWS: usize = 16;

/// A matrix in which each f32 holds the bits of two bf16 values that are neighbours in a row.
#[derive(Clone, Copy)]
pub(in crate::device::cpu) struct PairRows<'a> {
    pub(in crate::device::cpu) pairs: &'a [f32],
    /// The pairs from one row to the next.
    pub(in crate::device::cpu) stride: usize,
}

impl PairRows<'_> {
    /// Without its first `rows`, and the first `pairs` of each other.
    #[inline(always)]
    pub(in crate::device::cpu) fn skip(self, rows: usize, pairs: usize) -> Self {
        Self { pairs: &self.pairs[rows * self.stride + pairs..], ..self }
    }
}

pub(in crate::device::cpu) trait MatrixUnit<S: PairSimd>: Copy {
    /// The pairs of terms in a sum must be a multiple of this, which divides [`LANES`].
    const DEPTH: usize;

    /// Readies the thread for products, until the result is dropped.
    fn enter(self) -> impl Sized;

    /// Gives `take` each row of `0..rows`, and `Σ_pair left[row][pair] · right[pair][lane]`.
    fn multiply(
        self,
        simd: S,
        left: PairRows,
        rows: usize,
        right: &[f32],
        take: impl FnMut(usize, Lanes<S>),
    );
}
