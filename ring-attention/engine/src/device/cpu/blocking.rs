//! The sizes of a key chunk and of a Q block, chosen to fit the caches.
//!
//! They follow from the head sizes and the instructions alone, so the order of a sum depends on
//! neither the sequence length nor the number of threads.

use super::{arithmetic::Arithmetic, params::CpuParams};

/// The most tiles in a Q block. More would be no faster.
pub(super) const MAX_TILES: usize = 32;
/// The most tiles in a group, whose terms one product adds to dK or dV.
pub(super) const TILES_PER_GROUP: usize = 4;
/// The most keys in a key chunk. More would be no faster, and longer f32 sums lose accuracy.
pub(super) const MAX_KEY_CHUNK: usize = 192;
/// A key chunk's length is a multiple of this. Products in f32 take 4, 6 or 8 rows at once, depending
/// on the instruction set, so a full chunk leaves no remainder on any of them.
const WIDENED_MULTIPLE: usize = 24;
/// The same on a matrix unit. AMX takes so many rows at once, and so many terms of a sum.
const ROUNDED_MULTIPLE: usize = 32;

/// The budget for a tile's scores, which must stay in the L1 cache while keys and values stream
/// through it.
const SCORE_BYTES: usize = 12 << 10;
/// The budget for a key chunk's keys and values, which every tile reads from the L2 cache.
const KV_BYTES: usize = 192 << 10;
/// The budget for a Q block's queries and accumulators, which are read once for each key chunk.
const QUERY_BYTES: usize = 512 << 10;

#[derive(Clone, Copy)]
pub(super) struct Blocking {
    /// The keys that a Q block takes at a time.
    pub(super) keys_per_chunk: usize,
    /// The most tiles in a Q block. They share each key chunk while it is in the cache.
    pub(super) tiles_per_block: usize,
}

impl Blocking {
    /// Keys with gaps between their rows are slow to fetch, so larger Q blocks fetch them less often.
    /// In the forward pass, the size of a Q block changes no sum.
    pub(super) fn forward(params: &CpuParams, is_strided: bool) -> Self {
        let usual = Self::new(params, SCORE_BYTES);
        Self { tiles_per_block: usual.tiles_per_block * if is_strided { 4 } else { 1 }, ..usual }
    }

    /// The backward pass keeps dS beside each score, so only half as many scores fit.
    pub(super) fn backward(params: &CpuParams) -> Self {
        Self::new(params, SCORE_BYTES / 2)
    }

    fn new(params: &CpuParams, score_bytes: usize) -> Self {
        let (columns, width) = (params.dims.head_dim + params.dims.value_dim, params.tiling.width);
        let (size, score_bytes, multiple) = match params.arithmetic {
            Arithmetic::Widened(_) => (4, score_bytes, WIDENED_MULTIPLE),
            // Its operands leave more of the cache to the scores.
            Arithmetic::Rounded(_) => (2, 2 * score_bytes, ROUNDED_MULTIPLE),
        };
        let keys = (score_bytes / (4 * width)).min(KV_BYTES / (size * columns));
        Self {
            keys_per_chunk: (keys / multiple * multiple).clamp(multiple, MAX_KEY_CHUNK),
            tiles_per_block: (QUERY_BYTES / (4 * columns * width)).clamp(8, MAX_TILES),
        }
    }
}
