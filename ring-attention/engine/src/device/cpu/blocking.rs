//! How many keys and tiles are worked on together. It follows from the head sizes and the vector
//! width alone, so the order of a sum depends on neither the length nor the threads.

use super::params::CpuParams;

/// The most tiles in a band, and keys in a chunk. More gains nothing, and lengthens the f32 sums.
pub(super) const MAX_TILES: usize = 32;
pub(super) const MAX_CHUNK: usize = 192;
/// A chunk is a multiple of this, which the rows of every instruction set's product divide.
const STEP: usize = 24;

/// Bytes for a tile's scores, which stay in the first-level cache beside what streams through it.
const SCORES: usize = 12 << 10;
/// Bytes for a chunk's keys and values, which every tile reads from the second level.
const KEYS: usize = 192 << 10;
/// Bytes for a band's queries and sums, which are read once for each chunk.
const QUERIES: usize = 512 << 10;

#[derive(Clone, Copy)]
pub(super) struct Blocking {
    /// Keys per chunk.
    pub(super) chunk: usize,
    /// The most tiles that share each chunk of keys while it is in the cache.
    pub(super) tiles_per_block: usize,
}

impl Blocking {
    pub(super) fn forward(params: &CpuParams) -> Self {
        Self::new(params, SCORES)
    }

    /// Each score has a gradient beside it.
    pub(super) fn backward(params: &CpuParams) -> Self {
        Self::new(params, SCORES / 2)
    }

    fn new(params: &CpuParams, scores: usize) -> Self {
        let (row, width) =
            (4 * (params.dims.head_dim + params.dims.value_dim), params.tiling.width);
        let keys = (scores / (4 * width)).min(KEYS / row);
        Self {
            chunk: (keys / STEP * STEP).clamp(STEP, MAX_CHUNK),
            tiles_per_block: (QUERIES / (row * width)).clamp(8, MAX_TILES),
        }
    }
}
