//! A query's online softmax: its running state, and what that becomes once it has seen all its
//! keys.

/// The number of f32 values in the header of a running state.
///
/// A query's running state over some of the keys is a row of f32 values: this header, and then the
/// accumulator.
///
/// The header holds the largest score, `max`, and the sum of e^(score - `max`), `total`. The
/// accumulator is the mean of the values under those weights, because their sum could overflow.
/// With no keys, `max` is `f32::MIN` and the rest is 0; otherwise `total` is at least 1. A kernel
/// may use a slightly lower score than the largest as `max`. A sink is no part of the state.
pub(crate) const STATE_HEADER: usize = 2;

/// A query's final softmax, as the backward pass needs it: a key's weight is e^(score - `max`) ·
/// `factor`.
///
/// The log-sum-exp could not replace those two numbers. It is a single f32, so a large maximum
/// would swamp the logarithm of the sum, and then n keys that tie would each get a weight of 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Softmax {
    pub(crate) max: f32,
    /// It is 0 if no key has any weight.
    pub(crate) factor: f32,
    /// The weight of the sink.
    pub(crate) sink: f32,
}

/// What a query's running state and its sink come to, once it has seen all its keys.
pub(crate) struct Finalized {
    pub(crate) softmax: Softmax,
    /// The weight of all the keys together, which turns their mean value into the output.
    pub(crate) share: f32,
    pub(crate) lse: f32,
}

impl Softmax {
    /// The number of f32 values that it is stored as, in the order of its fields.
    pub(crate) const COLUMNS: usize = 3;

    pub(crate) fn from_row([max, factor, sink]: [f32; Self::COLUMNS]) -> Self {
        Self { max, factor, sink }
    }

    /// Finalizes the header of a [running state](STATE_HEADER) that covers all the keys. The sink
    /// joins only here, so it counts once on any number of ranks.
    #[inline(always)]
    pub(crate) fn finalize(max: f32, total: f32, sink: Option<f32>) -> Finalized {
        let top = sink.map_or(max, |sink| sink.max(max));
        // The comparison avoids subtracting an infinite sink from itself, which would give NaN.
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
