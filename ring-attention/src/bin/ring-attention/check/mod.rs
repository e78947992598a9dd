//! Compares results with f64, allowing the error that f32 arithmetic and the dtype explain.

mod approx;
mod columns;
mod dropout;
mod finite;
mod query;
mod rows;
mod softmax;
mod tally;
#[cfg(test)]
#[cfg(feature = "shm")]
mod tests;

use std::fmt;

use approx::Approx;
pub(crate) use finite::input_not_finite;
use ring_attention::{
    RingAttention,
    comm_core::{Collectives, Communicator, Reduction},
};
use tally::Tally;

use crate::{
    array::Scalar,
    failure::{Failure, Result},
    job::Results,
    problem::{CHUNK, Operand, Positions, Problem, Source},
};

/// About how many multiplications are spent on more samples than the fewest, so that a small job is
/// checked whole.
const BUDGET: usize = 1 << 22;

pub(crate) struct Verdict {
    rows: u64,
    /// The largest absolute error in the sampled rows.
    pub(crate) error: f64,
    /// The results that the rows were taken from.
    in_rows: Vec<String>,
    /// The others that were compared.
    in_columns: Vec<String>,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |names: &[String]| match names {
            [rest @ .., last] if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
            _ => names.concat(),
        };
        let Self { rows, error, in_rows, in_columns } = self;
        write!(f, "largest error {error:.2e} against f64, in {rows} rows of {}", list(in_rows))?;
        if !in_columns.is_empty() {
            write!(f, "; {} agree too", list(in_columns))?;
        }
        Ok(())
    }
}

/// One rank's results, and all that they came from.
#[derive(Clone, Copy)]
pub(crate) struct Checker<'a> {
    pub(crate) ring: &'a RingAttention,
    pub(crate) positions: &'a Positions,
    pub(crate) problem: &'a Problem,
    pub(crate) source: &'a dyn Source,
    pub(crate) results: &'a Results,
}

impl Checker<'_> {
    /// If a result on any rank is off by more than rounding explains, all ranks fail.
    pub(crate) fn check(&self) -> Result<Verdict> {
        let mut tally = Tally::default();
        finite::search_results(self, &mut tally);
        // A NaN spreads into the sums, which would then hide where it came from.
        tally = self.judge(tally)?;
        let known = rows::compare(self, &mut tally)?;
        let names = self.results.named().map(|(name, ..)| name);
        let (in_rows, mut in_columns): (Vec<_>, Vec<_>) =
            names.partition(|name| ["out", "lse", "grad_q"].contains(&name.as_str()));
        if !self.is_judged() {
            in_columns.clear();
        }
        if !in_columns.is_empty() {
            columns::compare(self, &known, &mut tally)?;
        }

        let mut rows = [known.len() as u64];
        self.ring.all_reduce(&mut rows, Reduction::Sum)?;
        Ok(Verdict { rows: rows[0], error: self.judge(tally)?.error, in_rows, in_columns })
    }

    /// The limits are those of sums in f32, which a baseline need not keep to.
    fn is_judged(&self) -> bool {
        self.results.lse.is_some()
    }

    /// The tally of all ranks, unless it has a fault.
    fn judge(&self, tally: Tally) -> Result<Tally> {
        match tally.pool(self.ring)? {
            Tally { fault: Some(fault), .. } if self.is_judged() => {
                Err(Failure::other(format!("the check failed: {}", fault.text)))
            }
            tally => Ok(tally),
        }
    }

    fn ranks(&self) -> usize {
        self.ring.world_size()
    }

    /// A value of a result that is shaped `like` an operand, which was rounded to its dtype.
    fn stored(&self, value: f64, like: Operand) -> Approx {
        let dtype = match like {
            Operand::GradLse => Scalar::F32,
            Operand::GradOut => self.problem.dtype.computed(),
            _ => self.problem.computed(like),
        };
        Approx::exact(value).rounded_to(dtype).flushed()
    }

    /// A weight, or the gradient of a score, as it enters a matrix product. A GPU's matrix units round
    /// it first.
    fn multiplied(&self, factor: Approx) -> Approx {
        let factor = factor.flushed();
        self.results.weights.map_or(factor, |dtype| factor.rounded_to(dtype))
    }
}
