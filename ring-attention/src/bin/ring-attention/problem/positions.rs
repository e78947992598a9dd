//! The rows of each operand that a rank holds.

use ring_attention_engine::{Attention, Side};

use super::{
    description::Problem,
    operand::Operand,
    source::{CHUNK, Selection},
};
use crate::failure::Result;

/// Where one rank's tokens lie in the sequence, in rising order.
pub(crate) struct Positions {
    pub(crate) queries: Vec<usize>,
    pub(crate) keys: Vec<usize>,
}

impl Positions {
    pub(crate) fn new(attention: &Attention) -> Self {
        Self { queries: attention.positions(Side::Queries), keys: attention.positions(Side::Keys) }
    }

    /// Those of the rank's rows of an operand.
    pub(crate) fn of(&self, problem: &Problem, operand: Operand) -> &[usize] {
        match operand {
            _ if operand.of_keys() => &self.keys,
            _ if problem.is_whole(operand) => &[0],
            _ => &self.queries,
        }
    }

    /// All the rank's rows of an operand.
    pub(crate) fn all_rows(&self, problem: &Problem, operand: Operand) -> Selection<'_> {
        let [batch, heads, ..] = problem.operands[&operand].shape;
        Selection { entries: 0..batch, heads: 0..heads, tokens: self.of(problem, operand) }
    }

    /// Visits the rank's rows of an operand, a few at a time.
    pub(crate) fn each_chunk(
        &self,
        problem: &Problem,
        operand: Operand,
        mut visit: impl FnMut(&Selection) -> Result<()>,
    ) -> Result<()> {
        let [batch, heads, ..] = problem.operands[&operand].shape;
        (0..batch * heads).try_for_each(|head| {
            self.of(problem, operand).chunks(CHUNK).try_for_each(|tokens| {
                visit(&Selection::of_head(head / heads, head % heads, tokens))
            })
        })
    }
}
