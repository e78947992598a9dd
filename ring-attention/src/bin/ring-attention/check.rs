//! Recomputes sampled rows in f64, with none of the library's masks, plan or kernel.

use ring_attention::{
    Attention, Output, RingAttention,
    comm_core::{Collectives, Communicator, Reduction},
};

use crate::{
    array::{Array, Float},
    failure::{Failure, Result},
    problem::{Operand, Problem, Selection, Source},
};

/// Rows sampled over all ranks, and on each at least.
const SAMPLES: usize = 96;
const SAMPLES_PER_RANK: usize = 4;
/// Keys read at a time.
const KEYS: usize = 1024;

/// One rank's results.
pub(crate) struct Results {
    pub(crate) out: Array,
    pub(crate) lse: Array,
    /// The global position of each row.
    pub(crate) positions: Vec<usize>,
}

impl Results {
    pub(crate) fn new(output: Output, problem: &Problem, attention: &Attention) -> Self {
        Self {
            out: Array::from_tensor(output.out, problem.dtype.computed()),
            lse: Array::from_tensor(output.lse, Float::F32),
            positions: attention.positions(),
        }
    }
}

pub(crate) struct Verdict {
    pub(crate) rows: u64,
    /// The largest absolute error.
    pub(crate) error: f64,
}

/// Checks some rows on every rank. If any is off by more than rounding explains, all ranks fail.
pub(crate) fn check(
    ring: &RingAttention,
    problem: &Problem,
    source: &impl Source,
    results: &Results,
) -> Result<Verdict> {
    let [batch, heads, tokens, _] = results.out.shape;
    let rows = batch * heads * tokens;
    let samples = (SAMPLES / ring.world_size()).max(SAMPLES_PER_RANK).min(rows);
    // The largest error, and the largest share of its limit that any error takes.
    let mut worst = [0.0f64; 2];
    for sample in 0..samples {
        // Evenly through the tokens, first and last included, and in turn through the heads.
        let (token, head) =
            (sample * (tokens - 1) / (samples - 1).max(1), sample % (batch * heads));
        let (entry, head) = (head % batch, head / batch);
        let exact = Row::compute(problem, source, [entry, head, results.positions[token]])?;
        let index = [entry, head, token];
        let got = results.out.values(index).chain(results.lse.values(index));
        for (got, (exact, limit)) in got.zip(exact.with_limits(problem)) {
            if got == exact
                || !got.is_finite() && !exact.is_finite() && (got.is_nan() || exact.is_nan())
            {
                continue;
            }
            let or_infinite = |x: f64| if x.is_nan() { f64::INFINITY } else { x };
            let error = or_infinite((got - exact).abs());
            worst = [worst[0].max(error), worst[1].max(or_infinite(error / limit))];
        }
    }
    let mut rows = [samples as u64];
    ring.all_reduce(&mut rows, Reduction::Sum)?;
    ring.all_reduce(&mut worst, Reduction::Max)?;
    let [error, share] = worst;
    if share > 1.0 {
        return Err(Failure::other(format!(
            "the check failed: against f64, the largest error is {error:.2e}, and one is \
             {share:.1} times what rounding explains"
        )));
    }
    Ok(Verdict { rows: rows[0], error })
}

/// The keys that a query sees, each tested against every option.
fn visible(problem: &Problem, entry: usize, query: usize) -> Vec<usize> {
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
            return Vec::new();
        };
        keys = k_ends[at]..k_ends[at + 1];
        offset = k_ends[at + 1] as i128 - q_ends[at + 1] as i128;
    }
    let sees = |key: &usize| {
        let distance = query as i128 + offset - *key as i128;
        (!flags.causal || distance >= 0)
            && flags.window_left.is_none_or(|left| distance <= left as i128)
            && flags.window_right.is_none_or(|right| -distance <= right as i128)
            && masks.key_lengths.as_ref().is_none_or(|lengths| *key < lengths[entry])
            && masks
                .key_ranges
                .as_ref()
                .is_none_or(|all| all[entry % all.len()][query].contains(key))
    };
    keys.filter(sees).collect()
}

struct Row {
    out: Vec<f64>,
    lse: f64,
    /// The output for the magnitudes of the values: the scale of its rounding errors.
    magnitudes: Vec<f64>,
    /// The same for the scores.
    score_magnitude: f64,
}

impl Row {
    fn compute(
        problem: &Problem,
        source: &impl Source,
        [entry, head, query]: [usize; 3],
    ) -> Result<Self> {
        let dims = &problem.dims;
        let read = |operand, head: usize, tokens: &[usize]| {
            source.rows(
                operand,
                &Selection { entries: entry..entry + 1, heads: head..head + 1, tokens },
            )
        };
        let scale = problem.flags.scale.map_or((dims.head_dim as f64).sqrt().recip(), f64::from);
        let q: Vec<f64> = read(Operand::Q, head, &[query])?.values([0; 3]).collect();
        let (keys, kv_head) = (visible(problem, entry, query), head / (dims.heads / dims.kv_heads));

        let (mut scores, mut score_magnitude) = (Vec::new(), 0.0f64);
        for keys in keys.chunks(KEYS) {
            let k = read(Operand::K, kv_head, keys)?;
            for row in 0..keys.len() {
                let terms = k.values([0, 0, row]).zip(&q).map(|(k, q)| k * q * scale);
                let (score, size) =
                    terms.fold((0.0, 0.0), |(sum, size), x| (sum + x, size + x.abs()));
                scores.push(score);
                score_magnitude = score_magnitude.max(size);
            }
        }
        let max = scores.iter().copied().fold(f64::MIN, f64::max);
        let total: f64 = scores.iter().map(|score| (score - max).exp()).sum();

        let (mut out, mut magnitudes) = (vec![0.0; dims.value_dim], vec![0.0; dims.value_dim]);
        for (keys, scores) in keys.chunks(KEYS).zip(scores.chunks(KEYS)).filter(|_| total != 0.0) {
            let v = read(Operand::V, kv_head, keys)?;
            for (row, score) in scores.iter().enumerate() {
                let weight = (score - max).exp() / total;
                for ((out, magnitude), v) in
                    out.iter_mut().zip(&mut magnitudes).zip(v.values([0, 0, row]))
                {
                    *out += weight * v;
                    *magnitude += weight * v.abs();
                }
            }
        }
        Ok(Self { out, lse: max + total.ln(), magnitudes, score_magnitude })
    }

    /// The output and then the log-sum-exp, each with the error that f32 arithmetic and one last
    /// rounding can explain. An error in a score is a relative error in its weight.
    fn with_limits(&self, problem: &Problem) -> impl Iterator<Item = (f64, f64)> {
        let relative = f64::from(f32::EPSILON) * (64.0 + 4.0 * self.score_magnitude);
        let out = self.out.iter().zip(&self.magnitudes).map(move |(&out, magnitude)| {
            (out, relative * magnitude + problem.dtype.rounding(out.abs()))
        });
        out.chain([(self.lse, relative)])
    }
}
