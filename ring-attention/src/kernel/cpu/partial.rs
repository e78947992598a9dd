//! [Partial results](PARTIAL): merging two, and turning the last into the output.

use burn::tensor::Bytes;

use super::floats;
use crate::{
    Dimensions, Result,
    kernel::{Finalized, Goal, Outputs, PARTIAL, Precision, Softmax},
};

/// Folds `other` into `own`.
#[inline(always)]
pub(super) fn merge(own: &mut [f32], other: &[f32]) {
    let max = own[0].max(other[0]);
    let totals = [&*own, other].map(|partial| partial[1] * (partial[0] - max).exp());
    let total = totals[0] + totals[1];
    let [keep, take] = totals.map(|part| if total == 0.0 { 0.0 } else { part / total });
    own[..PARTIAL].copy_from_slice(&[max, total]);
    for (mean, other) in own[PARTIAL..].iter_mut().zip(&other[PARTIAL..]) {
        *mean = *mean * keep + other * take;
    }
}

/// The output and the log-sum-exp, from partial results over all the keys and a sink for each head.
pub(crate) fn conclude(
    mut partials: Bytes,
    dims: &Dimensions,
    precision: Precision,
    sinks: Option<&[f32]>,
) -> Result<Outputs<Bytes>> {
    let mut outputs = floats::outputs(Goal::Inference, dims, precision)?;
    let rows = outputs.out.chunks_exact_mut(dims.value_dim * precision.element().size());
    let partials = bytemuck::cast_slice_mut(&mut partials);
    let partials = partials.chunks_exact_mut(PARTIAL + dims.value_dim);
    let rows = rows.zip(outputs.lse.as_chunks_mut().0).zip(partials);
    for (row, ((out, log), partial)) in rows.enumerate() {
        let sink = sinks.map(|sinks| sinks[row / dims.queries % dims.heads]);
        let Finalized { share, lse, .. } = Softmax::finalize(partial[0], partial[1], sink);
        partial[PARTIAL..].iter_mut().for_each(|mean| *mean *= share);
        floats::narrow(&partial[PARTIAL..], precision, out);
        *log = lse.to_ne_bytes();
    }
    Ok(outputs)
}
