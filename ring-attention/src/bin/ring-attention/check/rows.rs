//! `out`, `lse` and `grad_q` of sampled queries, recomputed from the inputs alone.

use std::{collections::HashMap, ops::Range};

use super::{
    approx::{Approx, summing},
    checker::{BUDGET, Checker},
    query::Queries,
    softmax::{Softmax, Target},
    tally::{Place, Tally},
};
use crate::{
    array::Array,
    failure::Result,
    problem::{CHUNK, Operand, Selection},
};

/// Rows sampled over all ranks, and on each, at least.
const SAMPLES: usize = 96;
const SAMPLES_PER_RANK: usize = 4;
/// The most rows that are sampled because they are cheap.
const CHEAP_SAMPLES: usize = 1024;

/// What the gradients of the keys need to know of a query's whole row.
#[derive(Clone, Copy)]
pub(super) struct Summary {
    pub(super) softmax: Softmax,
    pub(super) delta: Approx,
}

/// By entry, head and token of this rank.
pub(super) type Summaries = HashMap<[usize; 3], Summary>;

pub(super) fn compare(checker: &Checker, tally: &mut Tally) -> Result<Summaries> {
    let [batch, heads, tokens, _] = checker.results.out.shape;
    let (dims, all_heads) = (&checker.problem.dims, batch * heads);
    let cheap = BUDGET / (dims.keys * (dims.head_dim + dims.value_dim)).max(1);
    let samples = cheap.clamp(SAMPLES, CHEAP_SAMPLES) / checker.ranks();
    let samples = samples.max(SAMPLES_PER_RANK).min(all_heads * tokens);
    let sample = |sample: usize| {
        // Evenly through the tokens, first and last included, and in turn through the heads.
        let token = if sample + 1 == samples { tokens - 1 } else { sample * tokens / samples };
        let head = (sample * all_heads.max(samples) / samples) % all_heads;
        let index = [head % batch, head / batch, token];
        Ok((index, compare_row(checker, index, tally)?))
    };
    (0..samples).map(sample).collect()
}

fn compare_row(checker: &Checker, index: [usize; 3], tally: &mut Tally) -> Result<Summary> {
    let (Checker { problem, source, results, .. }, [entry, head, token]) = (checker, index);
    let position = [checker.positions.queries[token]];
    let queries = Queries::read(problem, checker.sequence, *source, [entry, head], &position)?;
    let query = queries.get(0);
    let each = |operand, visit: &mut dyn FnMut(usize, &[f64])| {
        each_key(checker, operand, [entry, head], query.reach.keys.clone(), visit)
    };
    let mut compare = |name, like, got: &Array, want: &[Approx]| {
        for (column, (got, &want)) in got.values(index).zip(want).enumerate() {
            tally.measure(got, want.value);
            let place = Place { name, like, index: [entry, head, position[0], column] };
            tally.compare(|| place.to_string(), checker.stored(got, like), want);
        }
    };

    let (first, count) = (query.reach.keys.start, query.reach.keys.len());
    let mut logits = Vec::with_capacity(count);
    each(Operand::K, &mut |key, k| logits.push(query.score(key, k).map(|score| score.logit)))?;
    let seen =
        (first..).zip(&logits).filter_map(|(key, logit)| Some((Target::Key(key), (*logit)?)));
    let softmax = Softmax::of(seen.chain(query.sink.map(|sink| (Target::Sink, sink))));
    let weight = |key, logit| softmax.weight(Target::Key(key), logit).widened(summing(count));
    if let Some(lse) = &results.lse {
        compare("lse", Operand::GradLse, lse, &[softmax.lse(count)]);
    }

    let largest = logits.iter().flatten().max_by(|a, b| a.value.total_cmp(&b.value));
    let too_high = results
        .max_logits
        .as_ref()
        .zip(largest)
        .filter(|(got, logit)| logit.value > got[head].into());

    let grad_q = results.gradients.get(&Operand::Q);
    let mut out = vec![Approx::default(); problem.dims.value_dim];
    let mut grad_weights = Vec::with_capacity(grad_q.map_or(0, |_| count));
    each(Operand::V, &mut |key, v| {
        grad_weights.extend(grad_q.map(|_| query.grad_weight(key, v)));
        if let Some(logit) = logits[key - first] {
            // Weights are rounded before they are divided by their total, which is at least 1.
            let weight = checker.multiplied(weight(key, logit));
            (weight * query.dropout.factor(key)).accumulate(v, &mut out);
        }
    })?;
    compare("out", Operand::GradOut, &results.out, &out);

    let delta = query.delta(out.into_iter());
    if let Some(got) = grad_q {
        let mut want = vec![Approx::default(); problem.dims.head_dim];
        each(Operand::K, &mut |key, k| {
            if let Some(score) = query.score(key, k) {
                let grad_logit = weight(key, score.logit) * (grad_weights[key - first] - delta);
                let grad_product = checker.multiplied(grad_logit * score.damping) * query.scale;
                grad_product.flushed().accumulate(k, &mut want);
            }
        })?;
        compare("grad_q", Operand::Q, got, &want);
    }
    if let Some((got, &logit)) = too_high {
        let what =
            || format!("max_logits at head {head}, by token {} of entry {entry},", position[0]);
        tally.compare(what, checker.stored(got[head].into(), Operand::GradLse), logit);
    }
    Ok(Summary { softmax, delta })
}

/// Visits the rows of k or v that a head of q meets at these keys.
fn each_key(
    checker: &Checker,
    operand: Operand,
    [entry, head]: [usize; 2],
    keys: Range<usize>,
    visit: &mut dyn FnMut(usize, &[f64]),
) -> Result<()> {
    let dims = &checker.problem.dims;
    let (head, mut row) = (head / (dims.heads / dims.kv_heads), Vec::new());
    for first in keys.clone().step_by(CHUNK) {
        let tokens: Vec<_> = (first..keys.end.min(first + CHUNK)).collect();
        let rows = checker.source.rows(operand, &Selection::of_head(entry, head, &tokens))?;
        for (index, &key) in tokens.iter().enumerate() {
            row.clear();
            row.extend(rows.values([0, 0, index]));
            visit(key, &row);
        }
    }
    Ok(())
}
