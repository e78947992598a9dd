//! From a row's scores to its weights.
//!
//! An error in a score is a relative error in its weight, but a weight stays between 0 and 1, and a
//! key that is far ahead of the rest has all the weight however large its score is. So the bounds come
//! from the extremes of the scores, which keeps them tight for large logits too.

use super::approx::{Approx, EPSILON, summing};

/// What a weight belongs to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Target {
    Key(usize),
    Sink,
}

#[derive(Clone, Copy)]
pub(super) struct Softmax {
    /// The largest score. The logarithms below leave it out, so that it cannot swallow them.
    max: f64,
    /// Of the sum of e^(score - max): the least that it can be, its value, and the most.
    logs: [f64; 3],
    /// The weight of the largest score, if the scores are known.
    top: Option<(Target, Approx)>,
}

impl Softmax {
    pub(super) fn of(scores: impl Iterator<Item = (Target, Approx)> + Clone) -> Self {
        let top = scores.clone().max_by(|a, b| a.1.value.total_cmp(&b.1.value));
        let Some((target, top)) = top else { return Self::reported(f64::NEG_INFINITY) };
        if top.value.is_infinite() {
            return Self::reported(top.value);
        }
        let others = [-1.0, 0.0, 1.0].map(|side| {
            let others = scores.clone().filter(|(other, _)| *other != target);
            log_sum_exp(others.map(|(_, score)| score.value - top.value + side * score.slack))
        });
        let own = [-top.slack, 0.0, top.slack];
        let logs = [0, 1, 2].map(|side| log_sum_exp([own[side], others[side]].into_iter()));
        let [low, weight, high] =
            [0, 1, 2].map(|side| (1.0 + (others[2 - side] - own[side]).exp()).recip());
        Self { max: top.value, logs, top: Some((target, Approx::between(low, weight, high))) }
    }

    /// Known only by the log-sum-exp that the library gave, in f32.
    pub(super) fn reported(lse: f64) -> Self {
        let slack = 4.0 * EPSILON * (lse.abs() + 1.0);
        Self { max: lse, logs: [-slack, 0.0, slack], top: None }
    }

    /// Whether the row has neither a key nor a sink.
    pub(super) fn is_empty(&self) -> bool {
        self.max == f64::NEG_INFINITY
    }

    /// For a row of so many keys.
    pub(super) fn lse(&self, keys: usize) -> Approx {
        if self.max.is_infinite() {
            return Approx::exact(self.max);
        }
        let [low, log, high] = self.logs;
        let sum = Approx { value: self.max, slack: summing(keys) };
        (sum + Approx::between(low, log, high)).widened(4.0 * EPSILON)
    }

    pub(super) fn weight(&self, target: Target, score: Approx) -> Approx {
        match self.top {
            Some((top, weight)) if top == target => weight,
            _ if self.max.is_infinite() => Approx::exact((score.value == self.max).into()),
            _ => {
                let ([low, log, high], below) = (self.logs, score.value - self.max);
                let [least, weight, most] =
                    [below - score.slack - high, below - log, below + score.slack - low]
                        .map(|exponent| exponent.clamp(f64::NEG_INFINITY, 0.0).exp());
                Approx::between(least, weight, most)
            }
        }
    }
}

fn log_sum_exp(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let max = values.clone().fold(f64::MIN, f64::max);
    max + values.map(|value| (value - max).exp()).sum::<f64>().ln()
}
