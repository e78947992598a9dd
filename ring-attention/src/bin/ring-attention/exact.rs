//! One query's results in f64, with none of the library's masks, plan or kernel.

use crate::{
    array::Scalar,
    failure::Result,
    problem::{Operand, Problem, Selection, Source},
};

/// Keys read at a time.
const KEYS: usize = 1024;

pub(crate) struct Row {
    /// The log-sum-exp, the output and the gradient of q, as far as they can be known, each with the
    /// error that f32 arithmetic and the roundings to the dtype can explain.
    pub(crate) values: Vec<(f64, f64)>,
}

/// The keys in a query's range, each tested against every option, and the query's key position.
fn in_range(problem: &Problem, entry: usize, query: usize) -> (Vec<usize>, i128) {
    let Problem { dims, flags, masks, .. } = problem;
    let mut keys = 0..dims.keys;
    let mut offset = dims.keys as i128 - dims.queries as i128;
    if let Some(offsets) = &masks.query_offset {
        offset = offsets[entry].into();
    }
    if let Some(q_ends) = &masks.cu_seqlens {
        let k_ends = masks.cu_seqlens_k.as_ref().unwrap_or(q_ends);
        let Some(at) = q_ends.windows(2).position(|ends| (ends[0]..ends[1]).contains(&query))
        else {
            return (Vec::new(), 0);
        };
        keys = k_ends[at]..k_ends[at + 1];
        offset = k_ends[at + 1] as i128 - q_ends[at + 1] as i128;
    }
    let position = query as i128 + offset;
    let sees = |key: &usize| {
        let distance = position - *key as i128;
        (!flags.causal || distance >= 0)
            && flags.window_left.is_none_or(|left| distance <= left as i128)
            && flags.window_right.is_none_or(|right| -distance <= right as i128)
            && masks.key_lengths.as_ref().is_none_or(|lengths| *key < lengths[entry])
            && masks
                .key_ranges
                .as_ref()
                .is_none_or(|all| all[entry % all.len()][query].contains(key))
    };
    (keys.filter(sees).collect(), position)
}

/// Reads the operands of one query.
struct Reader<'a, S> {
    problem: &'a Problem,
    source: &'a S,
    /// Its entry, head and position.
    at: [usize; 3],
}

impl<S: Source> Reader<'_, S> {
    /// The query's row of an operand, which may be broadcast. It is empty if there is none.
    fn own(&self, operand: Operand) -> Result<Vec<f64>> {
        let Some(spec) = self.problem.operands.get(&operand) else { return Ok(Vec::new()) };
        let [entry, head, token] = [0, 1, 2].map(|axis| self.at[axis].min(spec.shape[axis] - 1));
        let row = Selection { entries: entry..entry + 1, heads: head..head + 1, tokens: &[token] };
        Ok(self.source.rows(operand, &row)?.values([0; 3]).collect())
    }

    /// Visits the rows of k or v at these keys, each with its place among them.
    fn each(
        &self,
        operand: Operand,
        keys: &[usize],
        mut visit: impl FnMut(usize, &[f64]),
    ) -> Result<()> {
        let ([entry, head, _], dims) = (self.at, &self.problem.dims);
        let (head, mut row) = (head / (dims.heads / dims.kv_heads), Vec::new());
        for (first, tokens) in (0..).step_by(KEYS).zip(keys.chunks(KEYS)) {
            let rows = self.source.rows(
                operand,
                &Selection { entries: entry..entry + 1, heads: head..head + 1, tokens },
            )?;
            for index in 0..tokens.len() {
                row.clear();
                row.extend(rows.values([0, 0, index]));
                visit(first + index, &row);
            }
        }
        Ok(())
    }
}

/// A sum, with the sum of its terms' magnitudes: the scale of its rounding errors.
#[derive(Clone, Copy, Default)]
struct Sum {
    value: f64,
    size: f64,
}

impl Sum {
    fn dot(a: &[f64], b: &[f64]) -> Self {
        a.iter().zip(b).fold(Self::default(), |sum, (a, b)| sum.plus(a * b))
    }

    fn plus(self, term: f64) -> Self {
        Self { value: self.value + term, size: self.size + term.abs() }
    }
}

impl Row {
    /// For a kernel that rounds its `weights`, and the gradients of its scores, if it does.
    pub(crate) fn compute(
        problem: &Problem,
        source: &impl Source,
        at: [usize; 3],
        weights: Option<Scalar>,
    ) -> Result<Self> {
        let (Problem { dims, flags, dtype, .. }, [entry, head, query]) = (problem, at);
        let reader = Reader { problem, source, at };
        let scale = flags.scale.map_or((dims.head_dim as f64).sqrt().recip(), f64::from);
        let [q, bias, visible] =
            [Operand::Q, Operand::Bias, Operand::Visible].map(|x| reader.own(x));
        let (q, bias, visible) = (q?, bias?, visible?);
        let element = |row: &[f64], index: usize| row.get(index).or(row.first()).copied();
        let slope = element(&reader.own(Operand::AlibiSlopes)?, head).unwrap_or(0.0);
        let sink = element(&reader.own(Operand::Sinks)?, head).unwrap_or(f64::NEG_INFINITY);

        let (mut keys, position) = in_range(problem, entry, query);
        keys.retain(|&key| {
            element(&visible, key) != Some(0.0) && element(&bias, key) != Some(f64::NEG_INFINITY)
        });
        // Each score, with its derivative by q·k.
        let mut scores: Vec<(Sum, f64)> = Vec::new();
        reader.each(Operand::K, &keys, |index, k| {
            let dot = Sum::dot(&q, k);
            let (mut score, mut rate) =
                (Sum { value: dot.value * scale, size: dot.size * scale.abs() }, scale);
            if let Some(cap) = flags.softcap.map(f64::from) {
                let squashed = (score.value / cap).tanh();
                (score.value, rate) = (cap * squashed, scale * (1.0 - squashed * squashed));
            }
            let penalty = slope * (position - keys[index] as i128).abs() as f64;
            scores.push((
                score.plus(element(&bias, keys[index]).unwrap_or(0.0)).plus(-penalty),
                rate,
            ));
        })?;
        let max = scores.iter().map(|(score, _)| score.value).fold(sink.max(f64::MIN), f64::max);
        let total = scores
            .iter()
            .map(|(score, _)| score.value)
            .chain([sink])
            .map(|s| (s - max).exp())
            .sum::<f64>();
        let weight = |index: usize| (scores[index].0.value - max).exp() / total;

        // An error in a score is a relative error in its weight, and counts only if there is weight.
        let weighty = (0..keys.len()).filter(|&index| weight(index) > 0.0);
        let size = weighty.map(|index| scores[index].0.size).fold(0.0, f64::max);
        let lse = max + total.ln();
        let relative = f64::from(f32::EPSILON)
            * (64.0 + 4.0 * size.max(if total > 0.0 { lse.abs() } else { 0.0 }));
        let mut values = vec![(lse, relative)];
        if flags.dropout > 0.0 {
            return Ok(Self { values });
        }

        let grad_out = reader.own(Operand::GradOut)?;
        let rounding = |weight: f64| weights.map_or(0.0, |of| of.rounding(weight.abs()));
        let mut rounded = vec![0.0; dims.value_dim];
        let (mut out, mut products) = (vec![Sum::default(); dims.value_dim], Vec::new());
        reader.each(Operand::V, &keys, |index, v| {
            out.iter_mut().zip(v).for_each(|(out, v)| *out = out.plus(weight(index) * v));
            // Weights are rounded before they are divided by their total, which is at least 1.
            rounded
                .iter_mut()
                .zip(v)
                .for_each(|(error, v)| *error += rounding(weight(index)) * v.abs());
            products.push(Sum::dot(&grad_out, v));
        })?;
        let limit = |(sum, rounded): (&Sum, f64)| {
            relative * sum.size + rounded + dtype.rounding(sum.value.abs())
        };
        let limits: Vec<_> = out.iter().zip(rounded).map(limit).collect();
        values.extend(out.iter().zip(&limits).map(|(out, &limit)| (out.value, limit)));
        if grad_out.is_empty() {
            return Ok(Self { values });
        }

        // The backward pass starts from the rounded output, and so has the output's error in δ.
        let grad_lse = element(&reader.own(Operand::GradLse)?, 0).unwrap_or(0.0);
        let delta =
            out.iter().zip(&grad_out).map(|(out, grad)| out.value * grad).sum::<f64>() - grad_lse;
        let slack: f64 = limits.iter().zip(&grad_out).map(|(limit, grad)| limit * grad.abs()).sum();
        let mut of_q = vec![(0.0, 0.0); dims.head_dim];
        reader.each(Operand::K, &keys, |index, k| {
            let (weight, product) = (weight(index), products[index]);
            let slope = weight * (product.value - delta) * scores[index].1;
            let error = weight * (relative * (product.size + delta.abs()) + slack);
            let error = (error + rounding(weight * (product.value - delta))) * scale.abs();
            for ((sum, limit), k) in of_q.iter_mut().zip(k) {
                (*sum, *limit) = (*sum + slope * k, *limit + error * k.abs());
            }
        })?;
        values.extend(
            of_q.into_iter().map(|(sum, limit)| (sum, limit + dtype.rounding(f64::abs(sum)))),
        );
        Ok(Self { values })
    }
}
