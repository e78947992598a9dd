//! The second product of a sweep: weights times a tile.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};

use super::{
    block::{row, share},
    products::{band, fragment},
    tile::Tile,
};
use crate::kernel::gpu::tiling::Tiling;

/// For each of the cube's rows, an f32 sum of weighted rows of tiles.
#[derive(CubeType)]
pub struct Sums<N: Size> {
    /// With matrix units, the plane's rows.
    fragments: Sequence<Matrix<f32>>,
    /// Without, the thread's share of the columns of its row.
    registers: Array<Vector<f32, N>>,
    #[cube(comptime)]
    count: usize,
    #[cube(comptime)]
    columns: usize,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl<N: Size> Sums<N> {
    pub fn new(#[comptime] columns: usize, #[comptime] tiling: Tiling) -> Self {
        let each =
            comptime!(if tiling.side > 0 { tiling.side } else { tiling.vector * tiling.lanes });
        let count = comptime!(columns.div_ceil(each));
        let mut fragments = Sequence::<Matrix<f32>>::new();
        let mut registers = Array::<Vector<f32, N>>::new(count);
        #[unroll]
        for part in 0..count {
            if comptime!(tiling.side > 0) {
                fragments.push(fragment::<f32>(
                    MatrixIdent::Accumulator,
                    MatrixLayout::Undefined,
                    tiling,
                ));
            } else {
                registers[part] = Vector::cast_from(0.0f32);
            }
        }
        Sums::<N> { fragments, registers, count, columns, tiling }
    }

    pub fn add<T: Float>(&mut self, weights: &Shared<[T]>, tile: &Tile<T, N>) {
        let tiling = comptime!(self.tiling);
        let stride = comptime!(tiling.stride(self.columns));
        let pitch = comptime!(tiling.pitch());
        if comptime!(tiling.side > 0) {
            let side = comptime!(tiling.side);
            for square in 0..comptime!(tiling.span / side) {
                let mut left = fragment::<T>(MatrixIdent::A, MatrixLayout::ColMajor, tiling);
                let mut right = fragment::<T>(MatrixIdent::B, MatrixLayout::RowMajor, tiling);
                let from = &weights[square * side * pitch + band(tiling)..];
                cmma::load(&mut left, from, comptime!(pitch as u32));
                #[unroll]
                for part in 0..self.count {
                    let from = &tile.values[(square * stride + part) * side / tiling.vector..];
                    cmma::load(&mut right, from, comptime!(stride as u32));
                    let sum = self.fragments.index(part);
                    cmma::execute(&left, &right, sum, sum);
                }
            }
        } else {
            let last = comptime!(self.columns / tiling.vector - 1);
            for other in 0..tiling.span {
                let weight = Vector::<f32, N>::cast_from(weights[other * pitch + row(tiling)]);
                #[unroll]
                for part in 0..self.count {
                    let at =
                        other * comptime!(stride / tiling.vector) + min(share(part, tiling), last);
                    self.registers[part] += weight * Vector::<f32, N>::cast_from(tile.values[at]);
                }
            }
        }
    }

    /// Puts one fragment of each plane in `scratch`.
    fn spill(&self, #[comptime] part: usize, scratch: &mut Shared<[f32]>) {
        let tiling = comptime!(self.tiling);
        let (to, pitch) = (&mut scratch[band(tiling)..], comptime!(tiling.pitch() as u32));
        cmma::store(to, self.fragments.index(part), pitch, MatrixLayout::ColMajor);
        sync_cube();
    }

    /// Multiplies the thread's row by `factor`. With matrix units this is slow.
    pub fn scale(&mut self, factor: f32, scratch: &mut Shared<[f32]>) {
        let tiling = comptime!(self.tiling);
        let pitch = comptime!(tiling.pitch());
        #[unroll]
        for part in 0..self.count {
            if comptime!(tiling.side > 0) {
                self.spill(part, scratch);
                for index in 0..comptime!(tiling.side / tiling.lanes) {
                    scratch[share(index, tiling) * pitch + row(tiling)] *= factor;
                }
                sync_cube();
                let (sum, from) = (self.fragments.index_mut(part), &scratch[band(tiling)..]);
                cmma::load_with_layout(sum, from, comptime!(pitch as u32), MatrixLayout::ColMajor);
                sync_cube();
            } else {
                self.registers[part] *= Vector::cast_from(factor);
            }
        }
    }

    /// If the thread's row is `real`, writes it to `target` from `start`, times `factor`; or adds it.
    pub fn write(
        &self,
        target: &mut [f32],
        start: usize,
        real: bool,
        factor: f32,
        scratch: &mut Shared<[f32]>,
        #[comptime] add: bool,
    ) {
        let tiling = comptime!(self.tiling);
        #[unroll]
        for part in 0..self.count {
            if comptime!(tiling.side > 0) {
                self.spill(part, scratch);
                for index in 0..comptime!(tiling.side / tiling.lanes) {
                    let column = part * tiling.side + share(index, tiling);
                    let sum =
                        scratch[share(index, tiling) * comptime!(tiling.pitch()) + row(tiling)];
                    if real && column < self.columns {
                        put(target, start + column, sum * factor, add);
                    }
                }
                sync_cube();
            } else {
                let column = share(part, tiling) * tiling.vector;
                let sums = self.registers[part];
                if real && column < self.columns {
                    #[unroll]
                    for element in 0..tiling.vector {
                        put(target, start + column + element, sums.extract(element) * factor, add);
                    }
                }
            }
        }
    }
}

#[cube]
fn put(target: &mut [f32], at: usize, value: f32, #[comptime] add: bool) {
    if comptime!(add) {
        target[at] += value;
    } else {
        target[at] = value;
    }
}
