//! Where the rows of the operands come from.

use std::ops::Range;

use super::operand::Operand;
use crate::{array::Array, failure::Result};

/// Some rows of an operand: these tokens, in rising order, of these entries and heads.
pub(crate) struct Selection<'a> {
    pub(crate) entries: Range<usize>,
    pub(crate) heads: Range<usize>,
    pub(crate) tokens: &'a [usize],
}

impl<'a> Selection<'a> {
    pub(crate) fn of_head(entry: usize, head: usize, tokens: &'a [usize]) -> Self {
        Self { entries: entry..entry + 1, heads: head..head + 1, tokens }
    }
}

/// The tokens that are read at a time, where an operand is not needed whole.
pub(crate) const CHUNK: usize = 1024;

/// Supplies any rows of the operands, in the dtype that is computed in.
pub(crate) trait Source {
    fn rows(&self, operand: Operand, selection: &Selection) -> Result<Array>;
}
