//! A tile of the rows that a cube sweeps over, in shared memory.

use cubecl::{
    cmma::{self, Matrix},
    prelude::*,
};

use super::block::{RowMap, rounds};
use crate::device::cubecl::tiling::Tiling;

/// The alignment that matrix units need of the memory that they read.
pub const ALIGNMENT: usize = 32;

#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub struct Tile<T: Float, N: Size> {
    pub values: Shared<[Vector<T, N>]>,
    /// For each row, one more than the start of the last tile in which it was not finite.
    marks: Shared<[u32]>,
    #[cube(comptime)]
    pub columns: usize,
    #[cube(comptime)]
    pub tiling: Tiling,
}

#[cube]
impl<T: Float, N: Size> Tile<T, N> {
    /// The cube must synchronise before it fills the tile.
    pub fn new(#[comptime] columns: usize, #[comptime] tiling: Tiling) -> Self {
        let vectors = comptime!(tiling.span * tiling.stride(columns) / tiling.vector);
        let mut marks = Shared::<[u32]>::new_slice(tiling.span);
        marks[UNIT_POS as usize % tiling.span] = 0;
        Tile::<T, N> {
            values: Shared::new_aligned_slice(vectors, ALIGNMENT),
            marks,
            columns,
            tiling,
        }
    }

    /// Reads the `rows` of `source` from `start`.
    ///
    /// A weight of 0 does not hide a NaN or an infinity. So a tile that is to be `weighed` has zeros
    /// in their place, and [`spoil`](Self::spoil) passes them on to those who see the row.
    pub fn fill<E: Float>(
        &mut self,
        source: &[Vector<E, N>],
        rows: &RowMap,
        start: usize,
        #[comptime] weighed: bool,
    ) {
        let tiling = comptime!(self.tiling);
        let given = comptime!(self.columns / tiling.vector);
        let padded = comptime!(tiling.padded(self.columns) / tiling.vector);
        let stride = comptime!(tiling.stride(self.columns) / tiling.vector);
        let all = comptime!(tiling.span * padded);
        let zero = Vector::<T, N>::cast_from(0.0f32);

        for round in 0..rounds(comptime!(all.div_ceil(tiling.threads())), tiling) {
            // Threads that are left over repeat the last read, which spares a branch.
            let at = min(round * comptime!(tiling.threads()) + UNIT_POS as usize, all - 1);
            let row = at / padded;
            let column = at % padded;
            let read = source[rows.address(start + row) + min(column, given - 1)];
            let mut value = Vector::<T, N>::cast_from(read);
            if comptime!(padded > given) {
                value = select(column < given, value, zero);
            }
            if comptime!(weighed) {
                let wide = Vector::<f32, N>::cast_from(read);
                let mut exponent = 0u32;
                #[unroll]
                for element in 0..tiling.vector {
                    exponent = max(exponent, u32::reinterpret(wide.extract(element)) << 1);
                }
                if exponent >= 0xff00_0000u32 {
                    value = zero;
                    self.marks[row] = start as u32 + 1;
                }
            }
            self.values[row * stride + column] = value;
        }
    }

    /// Reads the square that starts at `row`, and is number `part` across the head.
    pub fn load(&self, fragment: &mut Matrix<T>, row: usize, part: usize) {
        let tiling = comptime!(self.tiling);
        let stride = comptime!(tiling.stride(self.columns));
        let from = &self.values[(row * stride + part * tiling.side) / tiling.vector..];
        cmma::load(fragment, from, comptime!(stride as u32));
    }

    /// `weight`, or NaN if that row of the tile from `start` was not finite.
    pub fn spoil(&self, weight: f32, start: usize, row: usize) -> f32 {
        let bits = select(self.marks[row] == start as u32 + 1, 0x7fc0_0000u32, 0u32);
        f32::reinterpret(u32::reinterpret(weight) | bits)
    }
}
