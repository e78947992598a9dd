//! The first product of a sweep: the cube's rows times a tile, on matrix units or in registers.
//!
//! No one may know which thread has which element of a matrix fragment. So scores and weights pass
//! through shared memory, and the code between the products is the same on both paths.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};

use super::{
    block::{Rows, row, share},
    tile::{ALIGNMENT, Tile},
};
use crate::kernel::gpu::tiling::Tiling;

/// An element for each row of the tile and, within that, each row of the cube.
#[cube]
pub fn square<F: Float>(#[comptime] needed: bool, #[comptime] tiling: Tiling) -> Shared<[F]> {
    Shared::new_aligned_slice(
        comptime!(if needed { tiling.span * tiling.pitch() } else { 1 }),
        ALIGNMENT,
    )
}

/// The first of the cube's rows that this thread's plane multiplies.
#[cube]
pub fn band(#[comptime] tiling: Tiling) -> usize {
    UNIT_POS as usize / comptime!(tiling.lanes * tiling.side) * tiling.side
}

#[cube]
pub fn fragment<F: Float>(
    #[comptime] role: MatrixIdent,
    layout: MatrixLayout,
    #[comptime] tiling: Tiling,
) -> Matrix<F> {
    Matrix::<F>::from_value(role, tiling.side, tiling.side, tiling.side, layout, F::new(0.0f32))
}

/// The cube's own rows of an array.
#[derive(CubeType)]
pub struct Own<T: Float> {
    /// With matrix units, the plane's rows.
    fragments: Sequence<Matrix<T>>,
    /// Without, where the thread's row starts in the array.
    start: usize,
}

#[cube]
impl<T: Float> Own<T> {
    /// Those from `first`. They pass through the `tile`.
    pub fn new<E: Float, N: Size>(
        source: &[Vector<E, N>],
        rows: &Rows,
        first: usize,
        tile: &mut Tile<T, N>,
    ) -> Self {
        let tiling = comptime!(tile.tiling);
        let mut fragments = Sequence::<Matrix<T>>::new();
        if comptime!(tiling.side > 0) {
            let count = comptime!(tile.columns.div_ceil(tiling.side));
            let stride = comptime!(tiling.stride(tile.columns));
            #[unroll]
            for _ in 0..count {
                fragments.push(fragment::<T>(MatrixIdent::A, MatrixLayout::RowMajor, tiling));
            }
            for round in 0..comptime!(tiling.rows.div_ceil(tiling.span)) {
                tile.fill::<E>(source, rows, first + round * tiling.span, false);
                sync_cube();
                if band(tiling) / tiling.span == round {
                    #[unroll]
                    for part in 0..count {
                        let at = band(tiling) % tiling.span * stride + part * tiling.side;
                        let from = &tile.values[at / tiling.vector..];
                        cmma::load(fragments.index_mut(part), from, comptime!(stride as u32));
                    }
                }
                sync_cube();
            }
        }
        let start = rows.locate(first + row(tiling)) * comptime!(tile.columns / tiling.vector);
        Own::<T> { fragments, start }
    }

    /// The products of the thread's row with its [share] of the tile's rows. The cube must
    /// synchronise before it writes to `scratch` again.
    pub fn times<E: Float, N: Size>(
        &self,
        source: &[Vector<E, N>],
        tile: &Tile<T, N>,
        scratch: &mut Shared<[f32]>,
    ) -> Array<f32> {
        let tiling = comptime!(tile.tiling);
        let stride = comptime!(tiling.stride(tile.columns));
        let count = comptime!(tiling.scores());
        let mut products = Array::<f32>::new(count);
        if comptime!(tiling.side > 0) {
            let side = comptime!(tiling.side);
            let pitch = comptime!(tiling.pitch());
            for square in 0..comptime!(tiling.span / side) {
                let sum =
                    fragment::<f32>(MatrixIdent::Accumulator, MatrixLayout::Undefined, tiling);
                let mut other = fragment::<T>(MatrixIdent::B, MatrixLayout::ColMajor, tiling);
                #[unroll]
                for part in 0..comptime!(tile.columns.div_ceil(side)) {
                    let from = &tile.values[(square * stride + part) * side / tiling.vector..];
                    cmma::load(&mut other, from, comptime!(stride as u32));
                    cmma::execute(self.fragments.index(part), &other, &sum, &sum);
                }
                let to = &mut scratch[square * side * pitch + band(tiling)..];
                cmma::store(to, &sum, comptime!(pitch as u32), MatrixLayout::ColMajor);
            }
            sync_cube();
            for index in 0..count {
                products[index] = scratch[slot(index, tiling) * pitch + row(tiling)];
            }
        } else {
            // Apart from the result, which loops index, so that these are sure to be registers.
            let mut sums = Array::<f32>::new(count);
            #[unroll]
            for index in 0..count {
                sums[index] = 0.0;
            }
            for column in 0..comptime!(tile.columns / tiling.vector) {
                let own = Vector::<f32, N>::cast_from(source[self.start + column]);
                #[unroll]
                for index in 0..count {
                    let at = slot(index, tiling) * comptime!(stride / tiling.vector) + column;
                    let other = Vector::<f32, N>::cast_from(tile.values[at]);
                    sums[index] += (own * other).vector_sum();
                }
            }
            #[unroll]
            for index in 0..count {
                products[index] = sums[index];
            }
        }
        products
    }
}

/// The row of the tile for a thread's score. Lanes that are left over repeat the last.
#[cube]
pub fn slot(index: usize, #[comptime] tiling: Tiling) -> usize {
    min(share(index, tiling), tiling.span - 1)
}
