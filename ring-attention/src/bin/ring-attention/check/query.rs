//! One query's scores in f64, with none of the library's masks, plan or kernel.

use std::collections::BTreeMap;

use ring_attention_engine::{
    Sequence,
    support::reference::{QueryDropout, Reach},
};

use super::approx::{Approx, EPSILON};
use crate::{
    array::Array,
    failure::Result,
    problem::{Operand, Problem, Selection, Source},
};

/// Some queries of one head, with their rows of every operand but k and v.
pub(super) struct Queries<'a> {
    problem: &'a Problem,
    sequence: &'a Sequence,
    entry: usize,
    head: usize,
    positions: &'a [usize],
    rows: BTreeMap<Operand, Array>,
}

impl<'a> Queries<'a> {
    pub(super) fn read(
        problem: &'a Problem,
        sequence: &'a Sequence,
        source: &dyn Source,
        [entry, head]: [usize; 2],
        positions: &'a [usize],
    ) -> Result<Self> {
        let mut rows = BTreeMap::new();
        for (&operand, spec) in problem.operands.iter().filter(|(operand, _)| !operand.of_keys()) {
            // An axis of length 1 is broadcast.
            let (entry, head) = (entry.min(spec.shape[0] - 1), head.min(spec.shape[1] - 1));
            let tokens = if problem.is_whole(operand) { &[0] } else { positions };
            rows.insert(operand, source.rows(operand, &Selection::of_head(entry, head, tokens))?);
        }
        Ok(Self { problem, sequence, entry, head, positions, rows })
    }

    pub(super) fn get(&self, index: usize) -> Query<'_> {
        let row = |operand| {
            let array = self.rows.get(&operand)?;
            Some(Row { array, index: [0, 0, index.min(array.shape[2] - 1)] })
        };
        let all = |operand| row(operand).map_or(Vec::new(), |row| row.all());
        let of_head = |operand| row(operand).map(|row| row.at(self.head));
        let (problem, position) = (self.problem, self.positions[index]);
        let reach = Reach::of(self.sequence, self.entry, position);
        let sink = of_head(Operand::Sinks).filter(|&sink| sink != f64::NEG_INFINITY);
        let default_scale = (problem.dims.head_dim as f64).sqrt().recip();
        Query {
            q: all(Operand::Q),
            grad_out: all(Operand::GradOut),
            grad_lse: row(Operand::GradLse).map_or(0.0, |row| row.at(0)),
            reach,
            sink: sink.map(|sink| Approx::exact(sink).widened(4.0 * EPSILON)),
            dropout: QueryDropout::new(
                problem.flags.dropout,
                problem.flags.seed,
                [self.entry, self.head, position],
            ),
            scale: problem.flags.scale.map_or(default_scale, f64::from),
            softcap: problem.flags.softcap.map(f64::from),
            slope: of_head(Operand::AlibiSlopes).unwrap_or(0.0),
            bias: row(Operand::Bias),
            visible: row(Operand::Visible),
        }
    }
}

#[derive(Clone, Copy)]
struct Row<'a> {
    array: &'a Array,
    index: [usize; 3],
}

impl Row<'_> {
    fn all(self) -> Vec<f64> {
        self.array.values(self.index).collect()
    }

    /// A row of one column is broadcast.
    fn at(self, column: usize) -> f64 {
        self.array.value(self.index, column.min(self.array.shape[3] - 1))
    }
}

pub(super) struct Query<'a> {
    pub(super) q: Vec<f64>,
    /// Empty without a backward pass.
    pub(super) grad_out: Vec<f64>,
    grad_lse: f64,
    pub(super) reach: Reach,
    pub(super) sink: Option<Approx>,
    pub(super) dropout: QueryDropout,
    pub(super) scale: f64,
    softcap: Option<f64>,
    slope: f64,
    bias: Option<Row<'a>>,
    visible: Option<Row<'a>>,
}

pub(super) struct Score {
    pub(super) logit: Approx,
    /// The softcap's derivative, or 1.
    pub(super) damping: Approx,
}

impl Query<'_> {
    /// None if the key is hidden.
    pub(super) fn score(&self, key: usize, k: &[f64]) -> Option<Score> {
        if !self.reach.sees(key) || self.visible.is_some_and(|row| row.at(key) == 0.0) {
            return None;
        }
        let bias = self.bias.map_or(0.0, |row| row.at(key));
        let (mut logit, mut damping) = (Approx::dot(&self.q, k) * self.scale, Approx::exact(1.0));
        if let Some(cap) = self.softcap {
            let [low, squashed, high] =
                [-logit.slack, 0.0, logit.slack].map(|off| ((logit.value + off) / cap).tanh());
            let squashed = Approx::between(low, squashed, high).widened(8.0 * EPSILON);
            (logit, damping) = (squashed * cap, damping - squashed * squashed);
        }
        let penalty = self.slope * (self.reach.position - key as i128).abs() as f64;
        logit += Approx { value: bias, slack: 4.0 * EPSILON * bias.abs() };
        logit += Approx { value: -penalty, slack: 4.0 * EPSILON * penalty.abs() };
        let hidden = bias == f64::NEG_INFINITY || logit.value == f64::NEG_INFINITY;
        (!hidden).then_some(Score { logit, damping })
    }

    /// The loss's gradient by the key's weight, before dropout.
    pub(super) fn grad_weight(&self, key: usize, v: &[f64]) -> Approx {
        Approx::dot(&self.grad_out, v) * self.dropout.factor(key)
    }

    /// δ, which the backward pass subtracts from the gradient of every weight.
    pub(super) fn delta(&self, out: impl Iterator<Item = Approx>) -> Approx {
        let (values, slacks): (Vec<_>, Vec<_>) = out.map(|out| (out.value, out.slack)).unzip();
        let slack = slacks.iter().zip(&self.grad_out).map(|(slack, grad)| slack * grad.abs()).sum();
        let rest = Approx { value: -self.grad_lse, slack };
        Approx::dot(&values, &self.grad_out) + rest.widened(2.0 * EPSILON)
    }

    /// The sum of each weight times its gradient, given δ.
    pub(super) fn mean_grad_weight(&self, delta: Approx) -> Approx {
        delta + Approx::exact(self.grad_lse)
    }
}
