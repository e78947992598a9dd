//! AMX in plain Rust, so that its kernel is tested on every machine. It panics where the processor
//! would fault.

use std::cell::RefCell;

use super::{
    tiles::{Configuration, TILE_ROWS, TileInstructions},
    traits::LANES,
};
use crate::device::cpu::simd::unpair;

#[derive(Clone, Copy)]
pub(in crate::device::cpu) struct Twin;

#[derive(Default)]
struct State {
    configuration: Configuration,
    tiles: [[[f32; LANES]; TILE_ROWS]; 8],
}

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

impl State {
    /// The rows of a register, and the f32 values in each.
    fn shape(&self, tile: usize) -> (usize, usize) {
        let Configuration { palette, rows, row_bytes, .. } = self.configuration;
        assert!(palette == 1 && rows[tile] > 0, "tmm{tile} is not configured");
        assert!(row_bytes[tile].is_multiple_of(4), "tmm{tile} has rows of part of a value");
        (rows[tile].into(), usize::from(row_bytes[tile] / 4))
    }
}

impl TileInstructions for Twin {
    fn configuration(self) -> Configuration {
        STATE.with_borrow(|state| state.configuration)
    }

    fn configure(self, &configuration: &Configuration) {
        let Configuration { palette, start_row, reserved, row_bytes, rows } = configuration;
        if palette == 0 {
            return STATE.set(State::default());
        }
        assert_eq!((palette, start_row, reserved), (1, 0, [0; 14]));
        for (tile, (rows, bytes)) in rows.into_iter().zip(row_bytes).enumerate() {
            let (most_rows, most_bytes) = if tile < 8 { (16, 64) } else { (0, 0) };
            let is_valid = rows <= most_rows && bytes <= most_bytes && (rows == 0) == (bytes == 0);
            assert!(is_valid, "tmm{tile} cannot have {rows} rows of {bytes} bytes");
        }
        STATE.set(State { configuration, ..State::default() });
    }

    fn zero<const TILE: usize>(self) {
        STATE.with_borrow_mut(|state| {
            state.shape(TILE);
            state.tiles[TILE] = Default::default();
        });
    }

    fn load<const TILE: usize>(self, from: &[f32], stride: usize) {
        self.zero::<TILE>();
        STATE.with_borrow_mut(|state| {
            let (rows, len) = state.shape(TILE);
            for (index, row) in state.tiles[TILE][..rows].iter_mut().enumerate() {
                row[..len].copy_from_slice(&from[index * stride..][..len]);
            }
        });
    }

    fn store<const TILE: usize>(self, to: &mut [f32], stride: usize) {
        STATE.with_borrow(|state| {
            let (rows, len) = state.shape(TILE);
            for (index, row) in state.tiles[TILE][..rows].iter().enumerate() {
                to[index * stride..][..len].copy_from_slice(&row[..len]);
            }
        });
    }

    fn add_products<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(self) {
        STATE.with_borrow_mut(|state| {
            let ((rows, lanes), (_, depth)) = (state.shape(SUMS), state.shape(LEFT));
            assert_eq!([state.shape(LEFT), state.shape(RIGHT)], [(rows, depth), (depth, lanes)]);
            let [sums, left, right] = state.tiles.get_disjoint_mut([SUMS, LEFT, RIGHT]).unwrap();
            for (sums, left) in sums.iter_mut().zip(&*left).take(rows) {
                // The low and the high halves of the pairs are summed apart.
                let (mut lows, mut highs) = ([0.0; LANES], [0.0; LANES]);
                for (&pair, right) in left.iter().zip(&*right).take(depth) {
                    let [low, high] = unpair(pair);
                    for lane in 0..LANES {
                        lows[lane] += low * unpair(right[lane])[0];
                        highs[lane] += high * unpair(right[lane])[1];
                    }
                }
                (0..lanes).for_each(|lane| sums[lane] += lows[lane] + highs[lane]);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;
    use crate::device::cpu::{
        simd::Plain,
        unit::{MatrixUnit, Tiles},
    };

    fn one_register(tile: usize, rows: u8, bytes: u16) -> Configuration {
        let mut configuration = Configuration { palette: 1, ..Configuration::default() };
        (configuration.rows[tile], configuration.row_bytes[tile]) = (rows, bytes);
        configuration
    }

    #[test]
    fn the_configuration_lies_as_the_processor_reads_it() {
        use std::mem::offset_of;
        let offsets = [offset_of!(Configuration, row_bytes), offset_of!(Configuration, rows)];
        assert_eq!((offsets, size_of::<Configuration>()), ([16, 48], 64));
    }

    #[test]
    fn what_would_fault_panics() {
        assert!(catch_unwind(|| Twin.zero::<0>()).is_err());
        for (tile, rows, bytes) in [(0, 17, 64), (0, 16, 68), (0, 0, 64), (8, 1, 4)] {
            assert!(catch_unwind(|| Twin.configure(&one_register(tile, rows, bytes))).is_err());
        }
        Twin.configure(&one_register(0, 16, 64));
        Twin.zero::<0>();
        assert!(catch_unwind(|| Twin.add_products::<0, 1, 2>()).is_err());
    }

    #[test]
    fn the_thread_gets_its_own_configuration_back() {
        for own in [one_register(3, 5, 12), Configuration::default()] {
            Twin.configure(&own);
            let entered = MatrixUnit::<Plain>::enter(Tiles(Twin));
            assert_ne!(Twin.configuration(), own);
            drop(entered);
            assert_eq!(Twin.configuration(), own);
        }
    }
}
