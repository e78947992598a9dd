//! A query's softmax once it has seen all its keys, and the gradients that follow from that alone.

use super::{Dense, Options, Wanted};
use crate::{Dimensions, Result, error::zeroed};

/// A key's weight is e^(score - `max`) · `factor`.
///
/// The log-sum-exp would not do in their place. It is one f32, so beside a large maximum it loses the
/// sum, and then n keys that tie would each get a weight of 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Softmax {
    pub(crate) max: f32,
    /// It is 0 if no key has any weight.
    pub(crate) factor: f32,
    /// The weight of the sink.
    pub(crate) sink: f32,
}

/// All that follows from a query's statistics and its sink.
pub(crate) struct Finalized {
    pub(crate) softmax: Softmax,
    /// The weight of all the keys together, which turns their mean value into the output.
    pub(crate) share: f32,
    pub(crate) lse: f32,
}

impl Softmax {
    /// It is stored as so many f32 values, in the order of its fields.
    pub(crate) const COLUMNS: usize = 3;

    pub(crate) fn from_row([max, factor, sink]: [f32; Self::COLUMNS]) -> Self {
        Self { max, factor, sink }
    }

    /// From the statistics of a [partial result](super::PARTIAL) over all the keys.
    #[inline(always)]
    pub(crate) fn finalize(max: f32, total: f32, sink: Option<f32>) -> Finalized {
        let top = sink.map_or(max, |sink| sink.max(max));
        // The test keeps an infinite sink from meeting itself, which would give NaN.
        let below_top = |logit: f32| if logit == top { 1.0 } else { (logit - top).exp() };
        let (of_keys, of_sink) = (below_top(max), sink.map_or(0.0, below_top));
        let sum = total * of_keys + of_sink;
        let divisor = if sum == 0.0 { 1.0 } else { sum };
        let factor = if total == 0.0 { 0.0 } else { of_keys / divisor };
        Finalized {
            softmax: Self { max, factor, sink: of_sink / divisor },
            share: total * of_keys / divisor,
            lse: top + sum.ln(),
        }
    }
}

/// What [`RowGradients`] needs of a query.
pub(crate) struct RowTerms {
    pub(crate) softmax: Softmax,
    /// The output times its gradient.
    pub(crate) product: f64,
    pub(crate) grad_lse: f32,
}

/// The gradients that need no pass over the keys, where they are wanted.
#[derive(Default)]
pub(crate) struct RowGradients {
    pub(crate) sinks: Option<Vec<f32>>,
    /// Of a bias with one element for all the keys of a query.
    pub(crate) flat_bias: Option<Vec<f32>>,
}

impl RowGradients {
    /// `rows` gives the terms of each of `[batch, heads, queries]`, and is called only if they are needed.
    pub(crate) fn new<M, I: Iterator<Item = RowTerms>>(
        dims: &Dimensions,
        options: &Options<M>,
        wanted: Wanted,
        rows: impl FnOnce() -> Result<I>,
    ) -> Result<Self> {
        let bias = options.bias.as_ref().map(|(bias, _)| bias);
        let flat: Option<&Dense<M>> = bias.filter(|bias| wanted.bias && bias.is_flat());
        if !wanted.sinks && flat.is_none() {
            return Ok(Self::default());
        }
        let mut of_sinks = zeroed::<f64>(&[dims.heads])?;
        let mut of_bias = zeroed::<f64>(&flat.map_or([0; 4], |bias| bias.shape))?;
        for (row, terms) in (0..dims.batch * dims.heads * dims.queries).zip(rows()?) {
            let (entry, head) = (row / dims.queries / dims.heads, row / dims.queries % dims.heads);
            let (sink, grad_lse) = (f64::from(terms.softmax.sink), f64::from(terms.grad_lse));
            // What has no weight takes no part, whatever the row's gradients hold.
            let sees_keys = terms.softmax.factor != 0.0;
            let product = if sees_keys { terms.product } else { 0.0 };
            if sink != 0.0 {
                of_sinks[head] += sink * (grad_lse - product);
            }
            // To raise all of a row's scores is to lower its sink, and to raise its log-sum-exp.
            if let Some(flat) = flat.filter(|_| sees_keys) {
                of_bias[flat.row([entry, head, row % dims.queries]).0] +=
                    grad_lse - sink * (grad_lse - product);
            }
        }
        let narrow = |sums: Vec<f64>| sums.into_iter().map(|sum| sum as f32).collect();
        Ok(Self {
            sinks: wanted.sinks.then(|| narrow(of_sinks)),
            flat_bias: flat.map(|_| narrow(of_bias)),
        })
    }
}
