//! Tensor maps, and the pieces that a copy of one box falls into.

use std::sync::Mutex;

use super::{Piece, swizzled};
use crate::{Result, ptx::Type};

const RANKS: usize = 5;
const TAG: [u8; 8] = *b"TENSRMAP";

/// Axes are innermost first, and those beyond the rank have size 1.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct TensorMap {
    pub(crate) address: u64,
    pub(crate) element: Type,
    pub(crate) rank: usize,
    pub(crate) shape: [u64; RANKS],
    /// In bytes.
    pub(crate) strides: [u64; RANKS],
    pub(crate) tile: [u32; RANKS],
    /// In bytes, or 0.
    pub(crate) swizzle: usize,
}

/// A map's 128 bytes are opaque, so here they hold only its number in this list.
static MAPS: Mutex<Vec<TensorMap>> = Mutex::new(Vec::new());

impl TensorMap {
    pub(crate) fn encode(self) -> [u8; 128] {
        let (mut maps, mut bytes) = (MAPS.lock().unwrap(), [0; 128]);
        bytes[..16].copy_from_slice([TAG, (maps.len() as u64).to_le_bytes()].as_flattened());
        maps.push(self);
        bytes
    }

    /// From the first 16 of its bytes or more.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let words = bytes.as_chunks().0;
        let map = MAPS.lock().unwrap().get(u64::from_le_bytes(words[1]) as usize).copied();
        map.filter(|_| words[0] == TAG)
            .ok_or_else(|| "there is no tensor map at that address".into())
    }

    /// The bytes in a row of the box.
    pub(crate) fn row(&self) -> usize {
        self.tile[0] as usize * self.element.bytes()
    }

    pub(crate) fn pieces(&self, corner: &[i32], shared: usize) -> Result<Vec<Piece>> {
        ensure!(corner.len() == self.rank, "the tensor map has {} dimensions", self.rank);
        let alignment = (8 * self.swizzle).max(128);
        ensure!(
            shared.is_multiple_of(alignment),
            "a box at {shared} is misaligned, for {alignment} bytes"
        );
        let element = self.element.bytes() as i64;
        let (left, width) = (i64::from(corner[0]) * element, self.shape[0] as i64 * element);
        ensure!(left % 16 == 0, "a box that starts at byte {left} of a row is misaligned");
        let (rows, mut pieces) = (self.tile[1..].iter().product::<u32>(), Vec::new());
        for mut row in 0..rows {
            let (mut start, mut is_inside) = (self.address, true);
            for axis in 1..self.rank {
                let index = (i64::from(corner[axis]) + i64::from(row % self.tile[axis])) as u64;
                is_inside &= index < self.shape[axis];
                start = start.wrapping_add(index.wrapping_mul(self.strides[axis]));
                row /= self.tile[axis];
            }
            for column in (left..left + self.row() as i64).step_by(16) {
                pieces.push(Piece {
                    shared: swizzled(shared + 16 * pieces.len(), self.swizzle),
                    global: start.wrapping_add_signed(column),
                    valid: if is_inside && column >= 0 {
                        (width - column).clamp(0, 16) as usize
                    } else {
                        0
                    },
                });
            }
        }
        Ok(pieces)
    }
}
