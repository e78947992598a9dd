//! [Partial results](PARTIAL): merging two, and turning the last into the output.

use burn::tensor::Bytes;

use super::{floats, softmax};
use crate::{
    Dimensions, Result,
    kernel::{PARTIAL, Precision},
};

/// Folds `other` into `own`.
#[inline(always)]
pub(super) fn merge(own: &mut [f32], other: &[f32]) {
    let max = own[0].max(other[0]);
    let [keep, take] = [own[0], other[0]].map(|before| (before - max).exp());
    own[0] = max;
    own[1..].iter_mut().zip(&other[1..]).for_each(|(sum, term)| *sum = *sum * keep + term * take);
}

/// The output and the log-sum-exp, from partial results over all the keys.
pub(crate) fn conclude(
    mut partials: Bytes,
    dims: &Dimensions,
    precision: Precision,
) -> Result<[Bytes; 2]> {
    let Dimensions { batch, heads, queries, value_dim, .. } = *dims;
    let mut out = floats::zeros(&[batch, heads, queries, value_dim], precision)?;
    let mut lse = floats::zeros(&[batch, heads, queries], Precision::F32)?;
    let rows = out.chunks_exact_mut(value_dim * precision.element().size());
    let partials = bytemuck::cast_slice_mut(&mut partials).chunks_exact_mut(PARTIAL + value_dim);
    for ((out, lse), partial) in rows.zip(lse.as_chunks_mut().0).zip(partials) {
        let (total, log) = softmax::conclude(partial, 1, 0);
        partial[PARTIAL..].iter_mut().for_each(|sum| *sum /= total);
        floats::narrow(&partial[PARTIAL..], precision, out);
        *lse = log.to_ne_bytes();
    }
    Ok([out, lse])
}
