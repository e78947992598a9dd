//! The squares that matrix units multiply. A plane holds each, as a fragment.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};

use crate::device::cubecl::tiling::Tiling;

/// The first of the cube's rows that this thread's plane multiplies.
#[cube]
pub fn band(#[comptime] tiling: Tiling) -> usize {
    UNIT_POS as usize / comptime!(tiling.lanes * tiling.side) * tiling.side
}

#[cube]
pub fn fragment<F: Float>(
    #[comptime] role: MatrixIdent,
    grid: MatrixLayout,
    #[comptime] tiling: Tiling,
) -> Matrix<F> {
    Matrix::<F>::from_value(role, tiling.side, tiling.side, tiling.side, grid, F::new(0.0f32))
}

/// A sum of no products.
#[cube]
pub fn accumulator(#[comptime] tiling: Tiling) -> Matrix<f32> {
    fragment::<f32>(MatrixIdent::Accumulator, MatrixLayout::Undefined, tiling)
}

/// Reads the plane's square from `column` of an array that lies as `[column][row]`.
#[cube]
pub fn get_square(
    sum: &mut Matrix<f32>,
    memory: &Shared<[f32]>,
    column: usize,
    #[comptime] tiling: Tiling,
) {
    let pitch = comptime!(tiling.pitch());
    let from = &memory[column * pitch + band(tiling)..];
    cmma::load_with_layout(sum, from, comptime!(pitch as u32), MatrixLayout::ColMajor);
}

/// The reverse of [`get_square`].
#[cube]
pub fn put_square(
    sum: &Matrix<f32>,
    memory: &mut Shared<[f32]>,
    column: usize,
    #[comptime] tiling: Tiling,
) {
    let pitch = comptime!(tiling.pitch());
    let to = &mut memory[column * pitch + band(tiling)..];
    cmma::store(to, sum, comptime!(pitch as u32), MatrixLayout::ColMajor);
}
