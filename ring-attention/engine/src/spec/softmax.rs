//! A query's online softmax: its running state, and what that becomes once it has seen all its keys.

/// A query's running state over some of the keys is a row of f32 values: a header of so many, and
/// then the accumulator.
///
/// The header is the largest score and the sum of e^(score - that). The accumulator is the mean of the
/// values under those weights, because their sum could overflow. With no keys, the largest score is
/// `f32::MIN` and the rest is 0; otherwise the sum is at least 1. A kernel may put a slightly lower
/// score in the largest one's place. A sink is no part of the state.
pub(crate) const STATE_HEADER: usize = 2;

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

    /// From the statistics of a [running state](STATE_HEADER) over all the keys.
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
