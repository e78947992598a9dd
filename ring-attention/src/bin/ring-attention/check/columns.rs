//! The gradients that are sums over queries: `grad_k`, `grad_v` and `grad_bias` at sampled keys, and
//! `grad_sinks`.
//!
//! Each rank adds up what its own queries give. To recompute every query's softmax would cost as much
//! as the job, so a query that was not sampled takes its `lse` and `out` from the results.

use ring_attention_engine::comm_core::{Collectives, Communicator, Reduction};

use super::{
    approx::{Approx, summing},
    checker::{BUDGET, Checker},
    query::{Queries, Query},
    rows::{Summaries, Summary},
    softmax::{Softmax, Target},
    tally::{Place, Sums, Tally},
};
use crate::{
    failure::Result,
    problem::{CHUNK, Operand, Selection},
};

/// The fewest and the most keys that are sampled over all ranks.
const SAMPLES: [usize; 2] = [8, 64];
/// About how many sums of `grad_k` and `grad_v` the ranks add up at a time.
const SUMS_PER_CALL: usize = 1 << 14;

pub(super) fn compare(checker: &Checker, known: &Summaries, tally: &mut Tally) -> Result<()> {
    let dims = &checker.problem.dims;
    let mut columns = Columns::new(checker, known)?;
    let (kv_heads, size) = (dims.batch * dims.kv_heads, columns.sums_per_kv_head());
    let step = SUMS_PER_CALL.div_ceil(size);
    for first in (0..kv_heads).step_by(step) {
        let kv_heads = first..kv_heads.min(first + step);
        let mut sums = Sums::new(kv_heads.len() * size);
        for (number, kv_head) in kv_heads.enumerate() {
            let kv_head = [kv_head / dims.kv_heads, kv_head % dims.kv_heads];
            let part = number * size..(number + 1) * size;
            columns.expect(kv_head, &mut sums.want[part.clone()])?;
            columns.observe(kv_head, &mut sums.got[part]);
        }
        sums.all_reduce(checker.engine)?;
        sums.compare(tally, |at| columns.describe(first + at / size, at % size));
    }
    columns.compare_sinks(tally)?;
    columns.compare_bias(tally)
}

/// The sums of one K/V head of one entry are laid out so: for each sampled key its row
/// of `grad_k` and its row of `grad_v`, and then the sum of `grad_v` over all keys.
struct Columns<'a> {
    checker: &'a Checker<'a>,
    known: &'a Summaries,
    /// The sampled keys, in rising order. They are the same for every K/V head and on every rank.
    keys: Vec<usize>,
    sinks: Vec<Approx>,
    bias: Option<Bias>,
}

/// This rank's part of `grad_bias`, at the sampled keys.
struct Bias {
    shape: [usize; 4],
    want: Vec<Approx>,
    /// The largest value in v, if the bias is the same for all keys.
    largest_value: Option<f64>,
}

impl Bias {
    /// The sums that a query adds to.
    fn row(&mut self, index: [usize; 3]) -> &mut [Approx] {
        let along =
            |row, axis: usize| row * self.shape[axis] + index[axis].min(self.shape[axis] - 1);
        let row = (0..3).fold(0, along);
        &mut self.want[row * self.shape[3]..][..self.shape[3]]
    }
}

impl<'a> Columns<'a> {
    fn new(checker: &'a Checker<'a>, known: &'a Summaries) -> Result<Self> {
        let keys = sample_keys(checker)?;
        let bias = checker.results.gradients.get(&Operand::Bias).map(|got| -> Result<_> {
            let [batch, heads, tokens, width] = got.shape;
            let largest_value = (width == 1).then(|| largest_value(checker)).transpose()?;
            let shape = [batch, heads, tokens, if width == 1 { 1 } else { keys.len() }];
            Ok(Bias { shape, want: vec![Approx::default(); shape.iter().product()], largest_value })
        });
        let (bias, sinks) =
            (bias.transpose()?, vec![Approx::default(); checker.problem.dims.heads]);
        Ok(Self { checker, known, keys, sinks, bias })
    }

    fn key_size(&self) -> usize {
        self.checker.problem.dims.head_dim + self.checker.problem.dims.value_dim
    }

    /// Under dropout a query's weights have no known total, so the sum of `grad_v` is left out.
    fn sums_per_kv_head(&self) -> usize {
        let problem = self.checker.problem;
        let total = if problem.flags.dropout > 0.0 { 0 } else { problem.dims.value_dim };
        (self.keys.len() * self.key_size() + total).max(1)
    }

    /// Adds what this rank's queries give to a K/V head's sums.
    fn expect(&mut self, [entry, kv_head]: [usize; 2], sums: &mut [Approx]) -> Result<()> {
        let Checker { problem, source, positions, .. } = *self.checker;
        let read = |operand| -> Result<Vec<Vec<f64>>> {
            let rows = source.rows(operand, &Selection::of_head(entry, kv_head, &self.keys))?;
            Ok((0..self.keys.len()).map(|key| rows.values([0, 0, key]).collect()).collect())
        };
        let rows = [read(Operand::K)?, read(Operand::V)?];
        let (of_keys, total) = sums.split_at_mut(self.keys.len() * self.key_size());
        let group = problem.dims.heads / problem.dims.kv_heads;
        for head in kv_head * group..(kv_head + 1) * group {
            for (first, positions) in (0..).step_by(CHUNK).zip(positions.queries.chunks(CHUNK)) {
                let queries = Queries::read(
                    problem,
                    self.checker.sequence,
                    source,
                    [entry, head],
                    positions,
                )?;
                for number in 0..positions.len() {
                    let (query, index) = (queries.get(number), [entry, head, first + number]);
                    let summary = self.summary(&query, index);
                    if !summary.softmax.is_empty() {
                        self.add_keys(&query, index, summary, &rows, of_keys);
                        self.add_totals(&query, index, summary, total);
                    }
                }
            }
        }
        Ok(())
    }

    fn summary(&self, query: &Query, index: [usize; 3]) -> Summary {
        self.known.get(&index).copied().unwrap_or_else(|| {
            let (checker, results) = (self.checker, self.checker.results);
            let lse = results.lse.as_ref().map_or(f64::NAN, |lse| lse.value(index, 0));
            let out = results.out.values(index).map(|out| checker.stored(out, Operand::GradOut));
            Summary { softmax: Softmax::reported(lse), delta: query.delta(out) }
        })
    }

    /// The relative error of a term in any of the sums.
    fn relative(&self) -> f64 {
        let dims = &self.checker.problem.dims;
        summing((dims.batch * dims.heads).saturating_mul(dims.queries).max(dims.keys))
    }

    fn add_keys(
        &mut self,
        query: &Query,
        index: [usize; 3],
        Summary { softmax, delta }: Summary,
        [k, v]: &[Vec<Vec<f64>>; 2],
        sums: &mut [Approx],
    ) {
        let (checker, relative, size) = (self.checker, self.relative(), self.key_size());
        for (slot, (&key, sums)) in self.keys.iter().zip(sums.chunks_mut(size)).enumerate() {
            let Some(score) = query.score(key, &k[slot]) else { continue };
            let (grad_k, grad_v) = sums.split_at_mut(query.q.len());
            let weight = softmax.weight(Target::Key(key), score.logit).widened(relative);
            let kept = checker.multiplied(weight) * query.dropout.factor(key);
            kept.accumulate(&query.grad_out, grad_v);

            let grad_logit = weight * (query.grad_weight(key, &v[slot]) - delta);
            let grad_product = checker.multiplied(grad_logit * score.damping) * query.scale;
            grad_product.flushed().accumulate(&query.q, grad_k);
            if let Some(bias @ Bias { largest_value: None, .. }) = &mut self.bias {
                bias.row(index)[slot] += grad_logit.flushed();
            }
        }
    }

    /// However little f32 can tell of the scores, a query's weights add up to 1. That fixes the sum of
    /// `grad_v` over all keys, and the gradient of a bias that is the same for all.
    fn add_totals(
        &mut self,
        query: &Query,
        index: [usize; 3],
        Summary { softmax, delta }: Summary,
        grad_v: &mut [Approx],
    ) {
        let (checker, relative) = (self.checker, self.relative());
        let sink = query.sink.map(|sink| softmax.weight(Target::Sink, sink).widened(relative));
        let sink = sink.unwrap_or_default();
        self.sinks[index[1]] += (-sink * delta).flushed();

        let [of_one, of_zero] = [1.0, 0.0].map(|x| checker.multiplied(Approx::exact(x)).slack);
        let slack = relative + of_one + query.reach.keys.len() as f64 * of_zero;
        let total = Approx { value: 1.0, slack } - sink;
        total.accumulate(&query.grad_out, grad_v);
        if let Some(bias) = &mut self.bias
            && let Some(largest) = bias.largest_value
        {
            let size = query.grad_out.iter().map(|grad| grad.abs()).sum::<f64>() * largest;
            let rounding = Approx { value: 0.0, slack: slack * size * query.dropout.boost };
            bias.row(index)[0] += query.mean_grad_weight(delta) - total * delta + rounding;
        }
    }

    /// Puts in what this rank's results say of a K/V head's sums.
    fn observe(&self, [entry, kv_head]: [usize; 2], sums: &mut [Approx]) {
        let checker = self.checker;
        let add = |operand, token, sums: &mut [Approx]| {
            let got = checker.results.gradients[&operand].values([entry, kv_head, token]);
            sums.iter_mut().zip(got).for_each(|(sum, got)| *sum += checker.stored(got, operand));
        };
        let (of_keys, total) = sums.split_at_mut(self.keys.len() * self.key_size());
        for (key, sums) in self.keys.iter().zip(of_keys.chunks_mut(self.key_size())) {
            if let Ok(token) = checker.positions.keys.binary_search(key) {
                let (grad_k, grad_v) = sums.split_at_mut(checker.problem.dims.head_dim);
                add(Operand::K, token, grad_k);
                add(Operand::V, token, grad_v);
            }
        }
        (0..checker.positions.keys.len()).for_each(|token| add(Operand::V, token, total));
    }

    /// One of a K/V head's sums, in words.
    fn describe(&self, kv_head: usize, at: usize) -> String {
        let dims = &self.checker.problem.dims;
        let (entry, head, column) =
            (kv_head / dims.kv_heads, kv_head % dims.kv_heads, at % self.key_size());
        let Some(&key) = self.keys.get(at / self.key_size()) else {
            return format!(
                "the sum of grad_v over the keys at entry {entry}, head {head}, column {column}"
            );
        };
        let (name, like, column) = match column.checked_sub(dims.head_dim) {
            None => ("grad_k", Operand::K, column),
            Some(column) => ("grad_v", Operand::V, column),
        };
        Place { name, like, index: [entry, head, key, column] }.to_string()
    }

    fn compare_sinks(&self, tally: &mut Tally) -> Result<()> {
        let (checker, like) = (self.checker, Operand::Sinks);
        let Some(got) = checker.results.gradients.get(&like) else { return Ok(()) };
        let got = got.values([0; 3]).map(|got| checker.stored(got, like)).collect();
        let mut sums = Sums { got, want: self.sinks.clone() };
        sums.all_reduce(checker.engine)?;
        let place = |head| Place { name: "grad_sinks", like, index: [0, 0, 0, head] };
        sums.compare(tally, |head| place(head).to_string());
        Ok(())
    }

    fn compare_bias(self, tally: &mut Tally) -> Result<()> {
        let (checker, like) = (self.checker, Operand::Bias);
        let Some(Bias { shape: [_, heads, tokens, width], want, largest_value }) = self.bias else {
            return Ok(());
        };
        let row = |at: usize| {
            [at / width / tokens / heads, at / width / tokens % heads, at / width % tokens]
        };
        let key = |at: usize| if largest_value.is_some() { 0 } else { self.keys[at % width] };
        let got =
            |at| checker.stored(checker.results.gradients[&like].value(row(at), key(at)), like);
        let mut sums = Sums { got: (0..want.len()).map(got).collect(), want };
        if checker.problem.is_whole(like) {
            sums.all_reduce(checker.engine)?;
        }
        sums.compare(tally, |at| {
            let [entry, head, token] = row(at);
            let query = checker.positions.of(checker.problem, like)[token];
            Place { name: "grad_bias", like, index: [entry, head, query, key(at)] }.to_string()
        });
        Ok(())
    }
}

/// Each rank names some of its own, so that the keys are spread over the ranks in any layout.
fn sample_keys(checker: &Checker) -> Result<Vec<usize>> {
    let (dims, own, ranks) = (&checker.problem.dims, &checker.positions.keys, checker.ranks());
    let rows = (dims.batch * dims.heads).saturating_mul(dims.queries);
    let cheap = BUDGET / rows.saturating_mul(dims.head_dim + dims.value_dim).max(1);
    let takes_part = checker.engine.rank().is_multiple_of(ranks.div_ceil(SAMPLES[1]));
    let count = cheap.clamp(SAMPLES[0], SAMPLES[1]).div_ceil(ranks).min(own.len());
    let samples = (0..if takes_part { count } else { 0 })
        .map(|sample| own[sample * (own.len() - 1) / (count - 1).max(1)] as u64);
    let all = checker.engine.all_gather(samples.collect())?.concat();
    let mut keys: Vec<_> = all.into_iter().map(|key| key as usize).collect();
    keys.retain(|&key| key < dims.keys);
    keys.sort_unstable();
    Ok(keys)
}

/// The largest magnitude among the finite values of v.
fn largest_value(checker: &Checker) -> Result<f64> {
    let mut largest = [0.0f64];
    checker.positions.each_chunk(checker.problem, Operand::V, |rows| {
        let rows = checker.source.rows(Operand::V, rows)?;
        let finite = rows.all_values().filter(|value| value.is_finite());
        largest[0] = finite.map(f64::abs).fold(largest[0], f64::max);
        Ok(())
    })?;
    checker.engine.all_reduce(&mut largest, Reduction::Max)?;
    Ok(largest[0])
}
