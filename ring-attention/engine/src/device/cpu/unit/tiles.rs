//! The product on AMX, which has eight tile registers of 16 rows by 64 bytes.

use super::traits::{LANES, MatrixUnit, PairRows, SPARE_ROWS, WIDTH};
use crate::device::cpu::{
    math::{Lanes, apart, load},
    simd::PairSimd,
};

/// The rows of a tile register.
pub(super) const TILE_ROWS: usize = SPARE_ROWS;

/// The shapes of the tile registers, as `ldtilecfg` reads them. With all zeros, they are not in use.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C, align(64))]
pub(in crate::device::cpu) struct Configuration {
    pub(super) palette: u8,
    pub(super) start_row: u8,
    pub(super) reserved: [u8; 14],
    pub(super) row_bytes: [u16; 16],
    pub(super) rows: [u8; 16],
}

impl Configuration {
    /// All eight registers at their largest.
    fn full() -> Self {
        let mut full = Self { palette: 1, ..Self::default() };
        full.row_bytes[..8].fill(4 * LANES as u16);
        full.rows[..8].fill(TILE_ROWS as u8);
        full
    }
}

/// The instructions of AMX. A stride counts the f32 values from one row to the next.
pub(in crate::device::cpu) trait TileInstructions: Copy {
    fn configuration(self) -> Configuration;
    fn configure(self, configuration: &Configuration);
    fn zero<const TILE: usize>(self);
    fn load<const TILE: usize>(self, from: &[f32], stride: usize);
    fn store<const TILE: usize>(self, to: &mut [f32], stride: usize);
    /// `SUMS[row][lane] += Σ_pair LEFT[row][pair] · RIGHT[pair][lane]`.
    fn add_products<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(self);
}

#[derive(Clone, Copy)]
pub(in crate::device::cpu) struct Tiles<T>(pub(in crate::device::cpu) T);

/// Puts back the configuration that the thread had, because other libraries remember theirs.
struct Restore<T: TileInstructions>(T, Configuration);

impl<T: TileInstructions> Drop for Restore<T> {
    fn drop(&mut self) {
        self.0.configure(&self.1);
    }
}

/// The sums of two registers by two.
#[repr(align(64))]
struct Block([f32; 2 * TILE_ROWS * WIDTH]);

impl<S: PairSimd, T: TileInstructions> MatrixUnit<S> for Tiles<T> {
    const DEPTH: usize = LANES;

    #[inline(always)]
    fn enter(self) -> impl Sized {
        let before = Restore(self.0, self.0.configuration());
        self.0.configure(&Configuration::full());
        before
    }

    #[inline(always)]
    fn multiply(
        self,
        simd: S,
        left: PairRows,
        rows: usize,
        right: &[f32],
        mut take: impl FnMut(usize, Lanes<S>),
    ) {
        apart(
            simd,
            #[inline(always)]
            move || {
                let (Block(block), mut stored) = (&mut Block([0.0; _]), 0..0);
                loop {
                    let next = stored.end..rows.min(stored.end + 2 * TILE_ROWS);
                    if !next.is_empty() {
                        self.sum(left.skip(next.start, 0), next.len() > TILE_ROWS, right);
                    }
                    // The vector units work on one block while the tile unit sums the next.
                    for (row, sums) in stored.zip(block.chunks_exact(WIDTH)) {
                        take(row, load(simd, sums));
                    }
                    if next.is_empty() {
                        return;
                    }
                    self.store(next.len() > TILE_ROWS, block);
                    stored = next;
                }
            },
        );
    }
}

/// Registers 0 and 1 hold the sums of a block's upper rows, and 2 and 3 those of its lower rows, if it
/// has any. 4 and 5 hold those rows of the left operand, and 6 and 7 the lanes of the right.
impl<T: TileInstructions> Tiles<T> {
    #[inline(always)]
    fn sum(self, left: PairRows, has_lower: bool, right: &[f32]) {
        let Self(tiles) = self;
        tiles.zero::<0>();
        tiles.zero::<1>();
        tiles.zero::<2>();
        tiles.zero::<3>();
        for (step, right) in right.chunks_exact(LANES * WIDTH).enumerate() {
            tiles.load::<4>(left.skip(0, step * LANES).pairs, left.stride);
            tiles.load::<6>(right, WIDTH);
            tiles.add_products::<0, 4, 6>();
            tiles.load::<7>(&right[LANES..], WIDTH);
            tiles.add_products::<1, 4, 7>();
            if has_lower {
                tiles.load::<5>(left.skip(TILE_ROWS, step * LANES).pairs, left.stride);
                tiles.add_products::<2, 5, 6>();
                tiles.add_products::<3, 5, 7>();
            }
        }
    }

    #[inline(always)]
    fn store(self, has_lower: bool, block: &mut [f32]) {
        let (upper, lower) = block.split_at_mut(TILE_ROWS * WIDTH);
        self.0.store::<0>(upper, WIDTH);
        self.0.store::<1>(&mut upper[LANES..], WIDTH);
        if has_lower {
            self.0.store::<2>(lower, WIDTH);
            self.0.store::<3>(&mut lower[LANES..], WIDTH);
        }
    }
}
