//! Compares sampled rows with their exact values.

use ring_attention::{
    Attention, RingAttention,
    comm_core::{Collectives, Communicator, Reduction},
};

use crate::{
    exact::Row,
    failure::{Failure, Result},
    job::Results,
    problem::{Operand, Problem, Source},
};

/// Rows sampled over all ranks, and on each at least.
const SAMPLES: usize = 96;
const SAMPLES_PER_RANK: usize = 4;

pub(crate) struct Verdict {
    pub(crate) rows: u64,
    /// The largest absolute error.
    pub(crate) error: f64,
    /// Which results were compared.
    pub(crate) of: &'static str,
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { rows, error, of } = self;
        write!(f, "largest error {error:.2e} against f64, in {rows} rows of {of}")
    }
}

/// Checks some rows on every rank. If any is off by more than rounding explains, all ranks fail.
pub(crate) fn check(
    ring: &RingAttention,
    attention: &Attention,
    problem: &Problem,
    source: &impl Source,
    results: &Results,
) -> Result<Verdict> {
    let [batch, heads, tokens, _] = results.out.shape;
    let (rows, positions) = (batch * heads * tokens, attention.positions());
    let samples = (SAMPLES / ring.world_size()).max(SAMPLES_PER_RANK).min(rows);
    // The largest error, and the largest share of its limit that any error takes.
    let mut worst = [0.0f64; 2];
    for sample in 0..samples {
        // Evenly through the tokens, first and last included, and in turn through the heads.
        let (token, head) =
            (sample * (tokens - 1) / (samples - 1).max(1), sample % (batch * heads));
        let (entry, head) = (head % batch, head / batch);
        let exact =
            Row::compute(problem, source, [entry, head, positions[token]], results.weights)?;
        let index = [entry, head, token];
        let of_q =
            results.gradients.get(&Operand::Q).into_iter().flat_map(|array| array.values(index));
        let lse = results.lse.iter().flat_map(|array| array.values(index));
        let got = lse.chain(results.out.values(index)).chain(of_q);
        let exact = exact.values.into_iter().skip(usize::from(results.lse.is_none()));
        for (got, (exact, limit)) in got.zip(exact) {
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
    // The limits are those of sums in f32, which a baseline need not keep to.
    if share > 1.0 && results.lse.is_some() {
        return Err(Failure::other(format!(
            "the check failed: against f64, the largest error is {error:.2e}, and one is \
             {share:.1} times what rounding explains"
        )));
    }
    let of = match (problem.flags.dropout > 0.0, problem.has(Operand::GradOut)) {
        (true, _) => "lse",
        (false, false) if results.lse.is_none() => "out",
        (false, true) if results.lse.is_none() => "out and grad_q",
        (false, false) => "out and lse",
        (false, true) => "out, lse and grad_q",
    };
    Ok(Verdict { rows: rows[0], error, of })
}
