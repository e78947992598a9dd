//! The comparisons in their order, and what they come to.

use std::fmt;

use ring_attention_engine::comm_core::{Collectives, Reduction};

use super::{checker::Checker, columns, finite, rows, tally::Tally};
use crate::failure::{Failure, Result};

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

impl Checker<'_> {
    /// If a result on any rank is off by more than rounding explains, all ranks fail.
    pub(crate) fn check(&self) -> Result<Verdict> {
        let mut tally = Tally::default();
        finite::search_results(self, &mut tally);
        // A NaN spreads into the sums, which would then hide where it came from.
        tally = self.judge(tally)?;
        let known = rows::compare(self, &mut tally)?;
        let names = self.results.named().map(|result| result.name);
        let (in_rows, mut in_columns): (Vec<_>, Vec<_>) =
            names.partition(|name| ["out", "lse", "grad_q"].contains(&name.as_str()));
        if !self.is_judged() {
            in_columns.clear();
        }
        if !in_columns.is_empty() {
            columns::compare(self, &known, &mut tally)?;
        }

        let mut rows = [known.len() as u64];
        self.engine.all_reduce(&mut rows, Reduction::Sum)?;
        Ok(Verdict { rows: rows[0], error: self.judge(tally)?.error, in_rows, in_columns })
    }

    /// The limits are those of sums in f32, which a baseline need not keep to.
    fn is_judged(&self) -> bool {
        self.results.lse.is_some()
    }

    /// The tally of all ranks, unless it has a fault.
    fn judge(&self, tally: Tally) -> Result<Tally> {
        match tally.all_reduce(self.engine)? {
            Tally { fault: Some(fault), .. } if self.is_judged() => {
                Err(Failure::other(format!("the check failed: {}", fault.text)))
            }
            tally => Ok(tally),
        }
    }
}
