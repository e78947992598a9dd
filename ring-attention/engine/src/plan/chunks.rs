//! K/V heads go round the ring one head chunk at a time, which bounds the memory that is in flight.

use super::partition::Lengths;
use crate::spec::{Dimensions, Precision};

/// A head chunk's K/V block and its running state each stay under this size, unless a single K/V
/// head is larger.
pub(crate) const CHUNK_BYTES: usize = 16 << 20;

/// The number of head chunks that the K/V heads of the whole batch are split into. `bulk` is
/// [`Plan::bulk`](super::Plan#structfield.bulk), which is the same on all ranks, so they all get
/// the same number.
pub(crate) fn head_chunks(
    dims: &Dimensions,
    precision: Precision,
    bulk: Lengths,
    chunk_bytes: usize,
) -> usize {
    let Dimensions { head_dim, value_dim, .. } = *dims;
    let block = bulk.keys.saturating_mul((head_dim + value_dim) * precision.element().size());
    let queries = bulk.queries.saturating_mul(dims.heads_per_kv());
    let state = queries.saturating_mul(4 * head_dim.max(value_dim));
    dims.all_kv_heads().div_ceil((chunk_bytes / block.max(state).max(1)).max(1))
}
