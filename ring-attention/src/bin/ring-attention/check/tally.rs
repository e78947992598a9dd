//! Comparisons, and the worst of them.

use std::fmt;

use ring_attention_engine::{
    Rank,
    comm_core::{Collectives, Reduction},
};

use super::approx::Approx;
use crate::{failure::Result, problem::Operand};

/// An element of a tensor.
pub(super) struct Place<'a> {
    pub(super) name: &'a str,
    /// The operand whose axes the tensor has.
    pub(super) like: Operand,
    /// With the token's position in the whole sequence.
    pub(super) index: [usize; 4],
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, like, index: [entry, head, token, column] } = self;
        let row = format_args!("{name} at entry {entry}, head {head}");
        match like {
            Operand::Sinks => write!(f, "{name} at head {column}"),
            Operand::AlibiSlopes => write!(f, "{name} at entry {entry}, head {column}"),
            Operand::GradLse => write!(f, "{row}, token {token}"),
            Operand::Bias | Operand::Visible => write!(f, "{row}, query {token}, key {column}"),
            _ => write!(f, "{row}, token {token}, column {column}"),
        }
    }
}

#[derive(Default)]
pub(super) struct Tally {
    /// The largest absolute error that was measured.
    pub(super) error: f64,
    /// The worst comparison that failed.
    pub(super) fault: Option<Fault>,
}

pub(super) struct Fault {
    /// How many times the error is what rounding explains.
    excess: f64,
    pub(super) text: String,
}

/// Equal infinities agree. A NaN agrees with nothing.
fn distance(a: f64, b: f64) -> f64 {
    if a == b { 0.0 } else { nan_as_infinity((a - b).abs()) }
}

fn nan_as_infinity(x: f64) -> f64 {
    if x.is_nan() { f64::INFINITY } else { x }
}

impl Tally {
    pub(super) fn measure(&mut self, got: f64, want: f64) {
        self.error = self.error.max(distance(got, want));
    }

    pub(super) fn compare(&mut self, what: impl FnOnce() -> String, got: Approx, want: Approx) {
        let (error, limit) = (distance(got.value, want.value), got.slack + want.slack);
        if error == 0.0 || error.is_finite() && error <= limit {
            return;
        }
        self.fail(nan_as_infinity(error / limit), || {
            let (what, got, want) = (what(), got.value, want.value);
            format!("{what} is {got:.6e}, but {want:.6e} in f64, and rounding explains {limit:.1e}")
        });
    }

    pub(super) fn fail(&mut self, excess: f64, text: impl FnOnce() -> String) {
        if self.fault.as_ref().is_none_or(|worst| excess > worst.excess) {
            self.fault = Some(Fault { excess, text: text() });
        }
    }

    /// The tally of all ranks.
    pub(super) fn all_reduce(self, engine: &Rank) -> Result<Self> {
        let mut worst = [self.error, self.fault.as_ref().map_or(0.0, |fault| fault.excess)];
        engine.all_reduce(&mut worst, Reduction::Max)?;
        let [error, excess] = worst;
        let own = self.fault.filter(|fault| fault.excess == excess).map(|fault| fault.text);
        Ok(Self { error, fault: first_text(engine, own)?.map(|text| Fault { excess, text }) })
    }
}

/// The text of the first rank that has one.
pub(super) fn first_text(engine: &Rank, own: Option<String>) -> Result<Option<String>> {
    let texts = engine.all_gather(own.unwrap_or_default().into_bytes())?;
    let first = texts.iter().find(|text| !text.is_empty());
    Ok(first.map(|text| String::from_utf8_lossy(text).into_owned()))
}

/// Results beside what they should be, where each rank may have a share of both.
pub(super) struct Sums {
    pub(super) got: Vec<Approx>,
    pub(super) want: Vec<Approx>,
}

impl Sums {
    pub(super) fn new(count: usize) -> Self {
        Self { got: vec![Approx::default(); count], want: vec![Approx::default(); count] }
    }

    /// Adds up the ranks' shares.
    pub(super) fn all_reduce(&mut self, engine: &Rank) -> Result<()> {
        let all = self.got.iter().chain(&self.want);
        let mut numbers: Vec<_> = all.flat_map(|sum| [sum.value, sum.slack]).collect();
        engine.all_reduce(&mut numbers, Reduction::Sum)?;
        let all = self.got.iter_mut().chain(&mut self.want);
        for (sum, &[value, slack]) in all.zip(numbers.as_chunks().0) {
            *sum = Approx { value, slack };
        }
        Ok(())
    }

    pub(super) fn compare(&self, tally: &mut Tally, what: impl Fn(usize) -> String) {
        for (at, (&got, &want)) in self.got.iter().zip(&self.want).enumerate() {
            tally.compare(|| what(at), got, want);
        }
    }
}
