//! The first product of a sweep: the cube's rows times a tile, on matrix units or in registers.
//!
//! No one may know which thread has which element of a matrix fragment. So scores and weights pass
//! through shared memory, and the code between the products is the same on both paths.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};

use super::{
    block::{RowMap, rounds, row, share},
    squares::{accumulator, band, fragment, put_square},
    tile::{ALIGNMENT, Tile},
};
use crate::device::cubecl::tiling::Tiling;

/// An element for each row of the tile and, within that, each row of the cube.
#[cube]
pub fn square<F: Float>(#[comptime] needed: bool, #[comptime] tiling: Tiling) -> Shared<[F]> {
    Shared::new_aligned_slice(
        comptime!(if needed { tiling.span * tiling.pitch() } else { 1 }),
        ALIGNMENT,
    )
}

/// The cube's own rows of an array.
#[derive(CubeType)]
pub struct Own<T: Float, N: Size> {
    /// With matrix units, the plane's rows; or if those are not resident, a tile of the cube's.
    fragments: Sequence<Matrix<T>>,
    stored: Tile<T, N>,
    /// Without matrix units, where the thread's row starts in the array.
    start: usize,
}

#[cube]
impl<T: Float, N: Size> Own<T, N> {
    /// Loads the rows from `first`. It may overwrite the `tile` on the way.
    pub fn new<E: Float>(
        source: &[Vector<E, N>],
        rows: &RowMap,
        first: usize,
        tile: &mut Tile<T, N>,
    ) -> Self {
        let tiling = comptime!(tile.tiling);
        let mut fragments = Sequence::<Matrix<T>>::new();
        if comptime!(tiling.side > 0 && tiling.resident) {
            let count = comptime!(tile.columns.div_ceil(tiling.side));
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
                        tile.load(fragments.index_mut(part), band(tiling) % tiling.span, part);
                    }
                }
                sync_cube();
            }
        }
        let stored = if comptime!(tiling.resident) {
            tile.clone()
        } else {
            let mut stored =
                Tile::<T, N>::new(tile.columns, comptime!(Tiling { span: tiling.rows, ..tiling }));
            stored.fill::<E>(source, rows, first, false);
            stored
        };
        let start = rows.address(first + row(tiling));
        Own::<T, N> { fragments, stored, start }
    }

    /// The products of the thread's row with its [share] of the tile's rows. The cube must
    /// synchronise before it writes to `scratch` again.
    pub fn times<E: Float>(
        &self,
        source: &[Vector<E, N>],
        tile: &Tile<T, N>,
        scratch: &mut Shared<[f32]>,
    ) -> Array<f32> {
        let tiling = comptime!(tile.tiling);
        let count = comptime!(tiling.scores());
        let mut products = Array::<f32>::new(count);
        if comptime!(tiling.side > 0) {
            let side = comptime!(tiling.side);
            let pitch = comptime!(tiling.pitch());
            for square in 0..rounds(comptime!(tiling.span / side), tiling) {
                let sum = accumulator(tiling);
                let mut other = fragment::<T>(MatrixIdent::B, MatrixLayout::ColMajor, tiling);
                #[unroll(tiling.resident)]
                for part in 0..rounds(comptime!(tile.columns.div_ceil(side)), tiling) {
                    tile.load(&mut other, square * side, part);
                    if comptime!(tiling.resident) {
                        cmma::execute(self.fragments.index(part), &other, &sum, &sum);
                    } else {
                        let mut own = fragment::<T>(MatrixIdent::A, MatrixLayout::RowMajor, tiling);
                        self.stored.load(&mut own, band(tiling), part);
                        cmma::execute(&own, &other, &sum, &sum);
                    }
                }
                put_square(&sum, scratch, square * side, tiling);
            }
            sync_cube();
            for index in 0..count {
                products[index] = scratch[slot(index, tiling) * pitch + row(tiling)];
            }
        } else {
            let stride = comptime!(tiling.stride(tile.columns));
            // These are kept apart from the result, which loops index, so that they are sure to
            // stay in registers.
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
