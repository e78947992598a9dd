//! A tile of the rows that a cube sweeps over, in shared memory.

use cubecl::{
    cmma::{self, Matrix},
    prelude::*,
};

use super::{
    block::{CubeWork, Grid, RowMap, rounds},
    quantized::widen,
};
use crate::{device::cubecl::tiling::Tiling, spec::Quantization};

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
        let last = comptime!(self.columns / self.tiling.vector - 1);
        for round in 0..self.rounds() {
            let (row, column) = self.cell(round);
            let read = source[rows.address(start + row) + min(column, last)];
            self.put::<E>(read, start, row, column, weighed);
        }
    }

    /// The same for keys or values that may be a cache's: in pages, and in words of 8-bit elements.
    pub fn fill_keys<K: Numeric, M: Size>(
        &mut self,
        source: &[Vector<K, M>],
        grid: &Grid,
        work: &CubeWork,
        start: usize,
        #[comptime] are_values: bool,
        #[comptime] quantization: Option<Quantization>,
    ) {
        let vector = comptime!(self.tiling.vector);
        let last = comptime!(self.columns / vector - 1);
        let rows = if comptime!(are_values) { work.values.clone() } else { work.keys.clone() };
        for round in 0..self.rounds() {
            let (row, column) = self.cell(round);
            let address = grid.key_address(work, &rows, start + row);
            if comptime!(quantization.is_some()) {
                let format = comptime!(quantization.unwrap_or(Quantization::Int8));
                let first = min(column, last) * vector;
                let word = u32::cast_from(source[address + first / 4].extract(0usize));
                let scale = source[address + comptime!(self.columns.div_ceil(4))].extract(0usize);
                let mut read = Vector::<f32, N>::cast_from(f32::reinterpret(u32::cast_from(scale)));
                #[unroll]
                for element in 0..vector {
                    let value = widen(word >> (8 * (first % 4 + element) as u32), format);
                    read.insert(element, read.extract(element) * value);
                }
                self.put::<f32>(read, start, row, column, are_values);
            } else {
                let read = Vector::<T, N>::cast_from(source[address + min(column, last)]);
                self.put::<T>(read, start, row, column, are_values);
            }
        }
    }

    /// How many vectors each thread fills.
    fn rounds(&self) -> usize {
        let tiling = comptime!(self.tiling);
        let all = comptime!(tiling.span * tiling.padded(self.columns) / tiling.vector);
        rounds(comptime!(all.div_ceil(tiling.threads())), tiling)
    }

    /// The row of this thread's vector in a `round`, and its number in that row.
    fn cell(&self, round: usize) -> (usize, usize) {
        let tiling = comptime!(self.tiling);
        let padded = comptime!(tiling.padded(self.columns) / tiling.vector);
        // Threads that are left over repeat the last read, which spares a branch.
        let at = round * comptime!(tiling.threads()) + UNIT_POS as usize;
        let at = min(at, comptime!(tiling.span * padded - 1));
        (at / padded, at % padded)
    }

    fn put<E: Float>(
        &mut self,
        read: Vector<E, N>,
        start: usize,
        row: usize,
        column: usize,
        #[comptime] weighed: bool,
    ) {
        let tiling = comptime!(self.tiling);
        let given = comptime!(self.columns / tiling.vector);
        let zero = Vector::<T, N>::cast_from(0.0f32);
        let mut value = Vector::<T, N>::cast_from(read);
        if comptime!(tiling.padded(self.columns) > self.columns) {
            value = select(column < given, value, zero);
        }
        if comptime!(weighed) {
            let wide = Vector::<f32, N>::cast_from(value);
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
        self.values[row * comptime!(tiling.stride(self.columns) / tiling.vector) + column] = value;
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
