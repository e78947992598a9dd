//! What a forward pass writes, and what its backward pass reads.

use super::{PARTIAL, Precision, Rows, Softmax};
use crate::Result;

/// What a forward pass is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// The output and the log-sum-exp.
    Inference,
    /// Those, and what the backward pass needs. Both passes must then round each score alike: at a
    /// logit of 1e9, one unit in the last place is a factor of e⁶⁴ in its weight.
    Training,
    /// [Partial results](PARTIAL) in place of the output, and no log-sum-exp.
    Partial,
}

/// The arrays of a forward pass. Each is `[batch, heads, queries, columns]`.
pub(crate) struct Outputs<T> {
    pub(crate) out: T,
    pub(crate) lse: T,
    /// For training, each query's [`Softmax`].
    pub(crate) softmax: Option<T>,
    /// For training in 16 bits, the output in f32. The gradient of a score is a difference from δ,
    /// the output times its gradient, so an error in δ would grow with whatever the keys have in common.
    pub(crate) unrounded: Option<T>,
}

/// One row of such an array.
#[derive(Clone, Copy)]
pub(crate) struct RowType {
    pub(crate) precision: Precision,
    pub(crate) columns: usize,
}

impl Goal {
    /// The arrays that it needs, for values of so many `columns`.
    pub(crate) fn outputs(self, precision: Precision, columns: usize) -> Outputs<RowType> {
        let wide = |columns| RowType { precision: Precision::F32, columns };
        let training = self == Self::Training;
        Outputs {
            out: match self {
                Self::Partial => wide(PARTIAL + columns),
                _ => RowType { precision, columns },
            },
            lse: wide(1),
            softmax: training.then(|| wide(Softmax::COLUMNS)),
            unrounded: (training && precision != Precision::F32).then(|| wide(columns)),
        }
    }
}

impl<T> Outputs<T> {
    pub(crate) fn as_mut(&mut self) -> Outputs<&mut T> {
        let Self { out, lse, softmax, unrounded } = self;
        Outputs { out, lse, softmax: softmax.as_mut(), unrounded: unrounded.as_mut() }
    }

    /// Pairs the arrays of two that were made for one goal.
    pub(crate) fn zip<U>(self, other: Outputs<U>) -> Outputs<(T, U)> {
        Outputs {
            out: (self.out, other.out),
            lse: (self.lse, other.lse),
            softmax: self.softmax.zip(other.softmax),
            unrounded: self.unrounded.zip(other.unrounded),
        }
    }

    pub(crate) fn map<U>(self, mut change: impl FnMut(T) -> U) -> Outputs<U> {
        Outputs {
            out: change(self.out),
            lse: change(self.lse),
            softmax: self.softmax.map(&mut change),
            unrounded: self.unrounded.map(change),
        }
    }

    pub(crate) fn try_map<U>(self, change: impl FnMut(T) -> Result<U>) -> Result<Outputs<U>> {
        let Outputs { out, lse, softmax, unrounded } = self.map(change);
        let (softmax, unrounded) = (softmax.transpose()?, unrounded.transpose()?);
        Ok(Outputs { out: out?, lse: lse?, softmax, unrounded })
    }
}

/// What the backward pass needs of the forward pass, for the queries that the rank computed.
pub(crate) struct Saved<M> {
    pub(crate) softmax: Rows<M>,
    /// In f32.
    pub(crate) out: Rows<M>,
}

impl<M> Outputs<Rows<M>> {
    /// `None` unless the pass was for training.
    pub(crate) fn saved(&self) -> Option<Saved<M>> {
        let out = self.unrounded.as_ref().unwrap_or(&self.out).clone();
        Some(Saved { softmax: self.softmax.clone()?, out })
    }
}

/// What a backward pass starts from.
pub(crate) struct Upstream<'a, M> {
    pub(crate) saved: &'a Saved<M>,
    pub(crate) grad_out: Rows<M>,
    pub(crate) grad_lse: Rows<M>,
}
