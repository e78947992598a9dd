//! What every comparison starts from.

use ring_attention_engine::{Rank, Sequence, comm_core::Communicator};

use super::approx::Approx;
use crate::{
    array::Scalar,
    job::Results,
    problem::{Operand, Positions, Problem, Source},
};

/// About how many multiplications are spent on more samples than the fewest, so that a small job is
/// checked whole.
pub(super) const BUDGET: usize = 1 << 22;

/// One rank's results, and all that they came from.
#[derive(Clone, Copy)]
pub(crate) struct Checker<'a> {
    pub(crate) engine: &'a Rank,
    pub(crate) positions: &'a Positions,
    pub(crate) problem: &'a Problem,
    /// The problem's, which is costly to make.
    pub(crate) sequence: &'a Sequence,
    pub(crate) source: &'a dyn Source,
    pub(crate) results: &'a Results,
}

impl Checker<'_> {
    pub(super) fn ranks(&self) -> usize {
        self.engine.world_size()
    }

    /// A value of a result that is shaped `like` an operand, which was rounded to its dtype.
    pub(super) fn stored(&self, value: f64, like: Operand) -> Approx {
        let dtype = match like {
            Operand::GradLse => Scalar::F32,
            Operand::GradOut => self.problem.dtype.computed(),
            _ => self.problem.computed(like),
        };
        Approx::exact(value).rounded_to(dtype).flushed()
    }

    /// A weight, or the gradient of a score, as it enters a matrix product. A GPU's matrix units round
    /// it first.
    pub(super) fn multiplied(&self, factor: Approx) -> Approx {
        let factor = factor.flushed();
        self.results.weights.map_or(factor, |dtype| factor.rounded_to(dtype))
    }
}
