//! Merges [running states](STATE_HEADER), and finalizes them into the output.

use super::floats;
use crate::{
    device::ViewMut,
    error::Result,
    spec::{Precision, STATE_HEADER, Softmax},
};

/// Folds the running state `other` into `own`. They belong to one query, and cover different keys.
#[inline(always)]
pub(super) fn merge(own: &mut [f32], other: &[f32]) {
    let max = own[0].max(other[0]);
    let totals = [&*own, other].map(|state| state[1] * (state[0] - max).exp());
    let total = totals[0] + totals[1];
    let [keep, take] = totals.map(|part| if total == 0.0 { 0.0 } else { part / total });
    own[..STATE_HEADER].copy_from_slice(&[max, total]);
    for (mean, other) in own[STATE_HEADER..].iter_mut().zip(&other[STATE_HEADER..]) {
        *mean = *mean * keep + other * take;
    }
}

/// Writes the output and the log-sum-exp, from running `states` that cover all the keys. `sinks`
/// has one logit for each head.
pub(super) fn finalize(
    states: &[u8],
    sinks: Option<&[f32]>,
    out: ViewMut,
    lse: ViewMut,
) -> Result<()> {
    let ([batch, heads, queries, columns], precision) =
        (out.shape(), Precision::of("out", out.dtype())?);
    let states = bytemuck::cast_slice::<_, f32>(states).chunks_exact(STATE_HEADER + columns);
    let (row_bytes, mut row) = (out.geometry.row_type().bytes(1), vec![0.0; columns]);
    for (number, state) in (0..batch * heads * queries).zip(states) {
        let (head, query) = (number / queries, number % queries);
        let sink = sinks.map(|sinks| sinks[head % heads]);
        let finalized = Softmax::finalize(state[0], state[1], sink);
        let means = row.iter_mut().zip(&state[STATE_HEADER..]);
        means.for_each(|(value, mean)| *value = mean * finalized.share);
        let start = out.geometry.start_in_head(head, query) * precision.element().size();
        floats::narrow(&row, precision, &mut out.memory[start..][..row_bytes]);
        let start = lse.geometry.start_in_head(head, query) * size_of::<f32>();
        lse.memory[start..][..size_of::<f32>()].copy_from_slice(&finalized.lse.to_ne_bytes());
    }
    Ok(())
}
