//! The second product of a sweep: weights times a tile.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};

use super::{
    block::{rounds, row, share},
    squares::{accumulator, band, fragment, get_square, put_square},
    tile::{ALIGNMENT, Tile},
};
use crate::device::cubecl::tiling::Tiling;

/// For each of the cube's rows, an f32 sum of weighted rows of tiles.
#[derive(CubeType)]
pub struct Sums<N: Size> {
    /// With matrix units, the plane's rows.
    fragments: Sequence<Matrix<f32>>,
    /// Shared memory in which single threads can reach the fragments' elements, as `[column][row]`.
    /// It holds one square at a time if the fragments stay in registers, and otherwise all of them.
    memory: Shared<[f32]>,
    /// Without matrix units, the thread's share of the columns of its row.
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
    /// Only [`scale`](Self::scale) and [`write`](Self::write) use the `scratch`.
    pub fn new(
        scratch: &Shared<[f32]>,
        #[comptime] columns: usize,
        #[comptime] tiling: Tiling,
    ) -> Self {
        let each =
            comptime!(if tiling.side > 0 { tiling.side } else { tiling.vector * tiling.lanes });
        let count = comptime!(columns.div_ceil(each));
        let mut fragments = Sequence::<Matrix<f32>>::new();
        let mut registers = Array::<Vector<f32, N>>::new(count);
        let mut memory = if comptime!(tiling.resident) {
            scratch.clone()
        } else {
            Shared::new_aligned_slice(comptime!(tiling.padded(columns) * tiling.pitch()), ALIGNMENT)
        };
        #[unroll(tiling.resident)]
        for part in 0..rounds(count, tiling) {
            if comptime!(tiling.side == 0) {
                registers[part] = Vector::cast_from(0.0f32);
            } else if comptime!(tiling.resident) {
                fragments.push(accumulator(tiling));
            } else {
                put_square(&accumulator(tiling), &mut memory, part * tiling.side, tiling);
            }
        }
        Sums::<N> { fragments, memory, registers, count, columns, tiling }
    }

    pub fn add<T: Float>(&mut self, weights: &Shared<[T]>, tile: &Tile<T, N>) {
        let tiling = comptime!(self.tiling);
        let pitch = comptime!(tiling.pitch());
        if comptime!(tiling.side > 0) {
            let side = comptime!(tiling.side);
            for square in 0..rounds(comptime!(tiling.span / side), tiling) {
                let mut left = fragment::<T>(MatrixIdent::A, MatrixLayout::ColMajor, tiling);
                let mut right = fragment::<T>(MatrixIdent::B, MatrixLayout::RowMajor, tiling);
                let from = &weights[square * side * pitch + band(tiling)..];
                cmma::load(&mut left, from, comptime!(pitch as u32));
                #[unroll(tiling.resident)]
                for part in 0..rounds(self.count, tiling) {
                    tile.load(&mut right, square * side, part);
                    if comptime!(tiling.resident) {
                        let sum = self.fragments.index(part);
                        cmma::execute(&left, &right, sum, sum);
                    } else {
                        let mut sum = accumulator(tiling);
                        get_square(&mut sum, &self.memory, part * side, tiling);
                        cmma::execute(&left, &right, &sum, &sum);
                        put_square(&sum, &mut self.memory, part * side, tiling);
                    }
                }
                if comptime!(!tiling.resident) {
                    sync_cube();
                }
            }
        } else {
            let stride = comptime!(tiling.stride(self.columns));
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

    /// Where the thread's row of a `part` starts in the memory, once it is there.
    fn expose(&mut self, part: usize) -> usize {
        let tiling = comptime!(self.tiling);
        let mut column = part * tiling.side;
        if comptime!(tiling.resident) {
            column = 0usize;
            put_square(self.fragments.index(part), &mut self.memory, column, tiling);
            sync_cube();
        }
        column * comptime!(tiling.pitch()) + row(tiling)
    }

    /// Multiplies the thread's row by `factor`. With matrix units this is slow.
    pub fn scale(&mut self, factor: f32) {
        let tiling = comptime!(self.tiling);
        #[unroll(tiling.resident)]
        for part in 0..rounds(self.count, tiling) {
            if comptime!(tiling.side > 0) {
                let at = self.expose(part);
                for index in 0..rounds(comptime!(tiling.side / tiling.lanes), tiling) {
                    self.memory[at + share(index, tiling) * comptime!(tiling.pitch())] *= factor;
                }
                if comptime!(tiling.resident) {
                    sync_cube();
                    get_square(self.fragments.index_mut(part), &self.memory, 0usize, tiling);
                    sync_cube();
                }
            } else {
                self.registers[part] *= Vector::cast_from(factor);
            }
        }
    }

    /// If the thread's row is `real`, writes it to `target` from `start`, times `factor`; or adds it.
    pub fn write(
        &mut self,
        target: &mut [f32],
        start: usize,
        real: bool,
        factor: f32,
        #[comptime] add: bool,
    ) {
        let tiling = comptime!(self.tiling);
        #[unroll(tiling.resident)]
        for part in 0..rounds(self.count, tiling) {
            if comptime!(tiling.side > 0) {
                let at = self.expose(part);
                for index in 0..rounds(comptime!(tiling.side / tiling.lanes), tiling) {
                    let column = part * tiling.side + share(index, tiling);
                    let sum = self.memory[at + share(index, tiling) * comptime!(tiling.pitch())];
                    if real && column < self.columns {
                        put(target, start + column, sum * factor, add);
                    }
                }
                if comptime!(tiling.resident) {
                    sync_cube();
                }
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
