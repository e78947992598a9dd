//! The shape of a kernel's work, which is fixed when it is compiled for a device.

use cubecl::ir::{DeviceProperties, features::MmaConfig};

use super::dtype::float;
use crate::{
    error::{Error, Result},
    spec::{Dimensions, Precision},
};

/// The most rows in a cube, and the most threads.
const ROWS: usize = 64;
const THREADS: usize = 256;
/// The most that a thread keeps in registers: scores, and without matrix units, columns of the
/// sums.
const SCORES: usize = 16;
const COLUMNS: usize = 64;
/// The most matrix fragments across a head that stay in registers. Lavapipe has a lower limit,
/// because it takes half a second to compile the product of each.
const FRAGMENTS: usize = 16;
const LAVAPIPE_FRAGMENTS: usize = 3;

/// Tests raise the largest plane to this, so that a software driver runs a card's grid of threads.
#[cfg(test)]
pub(crate) static PLANE: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);

/// A cube of threads owns some rows, queries or keys, and sweeps over tiles of the other kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub(super) rows: usize,
    /// How many threads share each row that the cube owns.
    pub(super) lanes: usize,
    /// The rows of a tile.
    pub(super) span: usize,
    /// The elements that are read at once.
    pub(super) vector: usize,
    /// The side of the matrix units' squares, or 0 if they are not used. A plane has one row of them.
    pub(super) side: usize,
    /// Whether the cube's rows and their sums stay in registers. Fragments that would not fit there lie
    /// in shared memory.
    pub(super) resident: bool,
    pub(super) head_dim: usize,
    pub(super) value_dim: usize,
    /// Query heads per K/V head.
    pub(super) group: usize,
}

impl Tiling {
    /// Chooses the tiling of a launch whose cubes own so many `rows` in all. Whether it uses the
    /// matrix units must not depend on `rows`, since every sweep of a call must round a score in
    /// the same way.
    pub(super) fn choose(
        device: &DeviceProperties,
        dims: &Dimensions,
        rows: usize,
        precision: Precision,
    ) -> Result<Self> {
        let (Dimensions { head_dim, value_dim, .. }, hardware) = (*dims, &device.hardware);
        let widest = head_dim.max(value_dim);
        let threads = THREADS.min(1 << hardware.max_units_per_cube.max(1).ilog2());
        let vector = vector(head_dim).min(vector(value_dim));
        let lavapipe = device.identity.name.starts_with("llvmpipe");
        let fragments = if lavapipe { LAVAPIPE_FRAGMENTS } else { FRAGMENTS };
        let shape = |rows: usize, lanes: usize, side| {
            let (rows, span) = (rows.min(threads / lanes), (SCORES * lanes).min(ROWS));
            let resident = side == 0 || widest <= fragments * side;
            Self {
                rows,
                lanes,
                span,
                vector,
                side,
                resident,
                head_dim,
                value_dim,
                group: dims.heads_per_kv(),
            }
        };

        let plane = hardware.plane_size_max as usize;
        #[cfg(test)]
        let plane = plane.max(PLANE.load(std::sync::atomic::Ordering::Relaxed));
        let queries = dims.heads_per_kv() * dims.queries;
        let side = side(device, precision)
            .filter(|&side| side <= queries.min(plane) && plane <= threads.min(side * side));
        // Where planes may be smaller than the largest, several compute the same squares. They must
        // not all add to one sum in memory.
        let with_matrices = side
            .map(|side| shape(ROWS, plane / side, side))
            .filter(|tiling| tiling.resident || hardware.plane_size_min as usize == plane);

        // A few queries, as in decoding, have many threads each.
        let few = [4, 16].into_iter().find(|&few| rows <= few).unwrap_or(ROWS);
        let lanes = widest.div_ceil(COLUMNS).next_power_of_two().max(ROWS / few).min(threads);

        let smaller = |tiling: &Self| match tiling {
            Self { resident: false, rows, span, .. } if rows > span => {
                Some(Self { rows: rows / 2, ..*tiling })
            }
            Self { span, side, .. } if span > side.max(&1) => {
                Some(Self { span: span / 2, ..*tiling })
            }
            _ => None,
        };
        let room = hardware.max_shared_memory_size;
        let candidates = with_matrices.into_iter().chain([shape(few, lanes, 0)]);
        let mut candidates =
            candidates.flat_map(|first| std::iter::successors(Some(first), smaller));
        candidates.find(|tiling| tiling.shared_bytes() <= room).ok_or_else(|| {
            Error::Unsupported(format!(
                "heads of {head_dim} and {value_dim} do not fit this GPU's {room} bytes of shared memory"
            ))
        })
    }

    pub(super) fn name(&self) -> &'static str {
        if self.side > 0 { "cmma" } else { "tiles" }
    }

    pub(super) fn threads(&self) -> usize {
        self.rows * self.lanes
    }

    /// How many scores of each tile one thread holds.
    pub(super) fn scores(&self) -> usize {
        self.span.div_ceil(self.lanes)
    }

    /// The elements in a row of a tile, of which those past `columns` are 0.
    pub(super) fn padded(&self, columns: usize) -> usize {
        columns.next_multiple_of(self.side.max(1))
    }

    /// The stride between the rows of a tile, padded so that they fall in different banks of shared
    /// memory.
    pub(super) fn stride(&self, columns: usize) -> usize {
        self.padded(columns) + if self.side > 0 { 8 } else { self.vector }
    }

    /// The padded stride of the scores, which lie as `[row of the tile][row of the cube]`.
    pub(super) fn pitch(&self) -> usize {
        self.rows + if self.side > 0 { 8 } else { 0 }
    }

    fn shared_bytes(&self) -> usize {
        let (element, scratch) = if self.side > 0 { (2, 4) } else { (4, 0) };
        let tiles = self.stride(self.head_dim) + self.stride(self.value_dim);
        let sums = self.padded(self.head_dim.max(self.value_dim)) * self.pitch() * 4;
        let stored = if self.resident { 0 } else { self.rows * (tiles * element + 8) + sums };
        // With two marks for each row of a tile, a maximum for each thread, and room for alignment.
        self.span * (tiles * element + self.pitch() * (element + scratch) + 8)
            + stored
            + 4 * self.threads()
            + 256
    }
}

/// How many elements of a row of so many `columns` can be read at once.
pub(super) fn vector(columns: usize) -> usize {
    if columns.is_multiple_of(4) { 4 } else { 1 }
}

/// The side of the largest squares of 16-bit numbers that the device multiplies into f32.
fn side(device: &DeviceProperties, precision: Precision) -> Option<usize> {
    let known = |&side: &u32| device.features.matmul.cmma.contains(&square(precision, side));
    [16, 8]
        .into_iter()
        .find(known)
        .filter(|_| precision != Precision::F32)
        .map(|side| side as usize)
}

fn square(precision: Precision, side: u32) -> MmaConfig {
    let (input, sum) = (float(precision), float(Precision::F32));
    MmaConfig { a_type: input, b_type: input, cd_type: sum, m: side, n: side, k: side }
}

#[cfg(test)]
mod tests {
    use cubecl::{
        ir::{HardwareProperties, MemoryDeviceProperties, features::Features},
        profile::TimingMethod,
    };

    use super::*;

    /// One with planes of 32, that multiplies squares of f16.
    fn card(side: u32, shared: usize) -> DeviceProperties {
        let hardware = HardwareProperties {
            load_width: 128,
            vector_register_count: None,
            plane_size_min: 32,
            plane_size_max: 32,
            max_bindings: 31,
            max_shared_memory_size: shared,
            max_cube_count: (65535, 65535, 65535),
            max_units_per_cube: 1024,
            max_cube_dim: (1024, 1024, 64),
            num_streaming_multiprocessors: None,
            num_cpu_cores: None,
            last_level_cache_size: None,
            num_tensor_cores: None,
            min_tensor_cores_dim: None,
            max_vector_size: 4,
            cube_mma_reserved_shared_memory: 0,
        };
        let mut features = Features::default();
        features.matmul.cmma.insert(square(Precision::F16, side));
        let memory = MemoryDeviceProperties::new(1 << 32, 256);
        DeviceProperties::new(features, memory, hardware, TimingMethod::System, Default::default())
    }

    #[test]
    fn every_head_has_a_tiling_that_the_kernels_can_run() {
        // The side, the KiB of shared memory, and the widest head that must reach the matrix units.
        for (side, kib, widest) in [(8, 32, 192), (16, 48, 256), (16, 227, 576)] {
            let card = card(side, kib << 10);
            for (head, rows) in (1..=1024).flat_map(|head| [1, 12, 4096].map(|rows| (head, rows))) {
                let shape = [1, 1, rows, head];
                let dims = Dimensions::new(shape, shape, shape).unwrap();
                let [tiling, by_key] = [rows, usize::MAX]
                    .map(|rows| Tiling::choose(&card, &dims, rows, Precision::F16).unwrap());
                assert_eq!(tiling.side, by_key.side);
                // Each row of a tile has a thread to clear its mark.
                assert!((tiling.span..=THREADS).contains(&tiling.threads()), "{tiling:?}");
                if tiling.side > 0 {
                    assert_eq!(tiling.side * tiling.lanes, 32, "{tiling:?}");
                    assert_eq!((tiling.rows | tiling.span) % tiling.side, 0, "{tiling:?}");
                } else {
                    assert!(rows < side as usize || head > widest, "{tiling:?}");
                }
            }
        }
    }
}
