//! The largest logit of each head, which QK-clip rescales the weights by.

use std::borrow::Borrow;

use comm_core::{Collectives, Reduction};

use super::call::Call;
use crate::{
    device::{Device, Strided},
    error::Result,
    exec::Link,
};

/// `rows` has one for each query that this rank has finalized. It starts with the largest score, and
/// then a number that is 0 if the query saw no key.
pub(super) fn max_logits<D: Device>(
    call: &Call,
    link: &Link<D>,
    rows: &Strided<D::Buffer>,
) -> Result<Vec<f32>> {
    let ([batch, heads, queries, columns], bytes) =
        (rows.shape(), link.device.download(rows.memory.borrow())?);
    let mut largest = vec![f32::NEG_INFINITY; call.dims.heads];
    let rows = bytes.chunks_exact(columns * size_of::<f32>()).take(batch * heads * queries);
    for (number, row) in rows.enumerate() {
        let [max, weight]: [f32; 2] = bytemuck::pod_read_unaligned(&row[..size_of::<[f32; 2]>()]);
        if (max, weight) != (f32::MIN, 0.0) {
            let head = &mut largest[call.share.heads.start + number / queries % heads];
            *head = head.max(max);
        }
    }
    link.counters.waiting(|| link.group.all_reduce(&mut largest, Reduction::Max))?;
    Ok(largest)
}
