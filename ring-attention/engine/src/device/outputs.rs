//! What a forward pass writes, and what its backward pass reads.

use super::view::ViewMut;
use crate::error::Result;

/// What a forward pass is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// The output and the log-sum-exp.
    Inference,
    /// Those, and what the backward pass needs. Both passes must then round each score alike: at a
    /// logit of 1e9, one unit in the last place is a factor of e⁶⁴ in its weight.
    Training,
    /// Each query's [running state](crate::spec::STATE_HEADER) in place of the output, and an empty log-sum-exp.
    State,
}

/// The arrays of a forward pass. Each is `[batch, heads, queries, columns]`.
pub(crate) struct Outputs<T> {
    pub(crate) out: T,
    pub(crate) lse: T,
    /// For training, each query's [`Softmax`](crate::spec::Softmax).
    pub(crate) softmax: Option<T>,
    /// For training in 16 bits, the output in f32. The gradient of a score is a difference from δ,
    /// the output times its gradient, so an error in δ would grow with whatever the keys have in common.
    pub(crate) unrounded: Option<T>,
}

impl<T> Outputs<T> {
    /// Without what only training needs.
    pub(crate) fn new(out: T, lse: T) -> Self {
        Self { out, lse, softmax: None, unrounded: None }
    }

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

/// What a backward pass starts from, for the queries that the rank computes.
#[derive(Clone, Copy)]
pub(crate) struct Upstream<T> {
    /// As the forward pass wrote it.
    pub(crate) softmax: T,
    /// The output, in f32.
    pub(crate) out: T,
    pub(crate) grad_out: T,
    pub(crate) grad_lse: T,
}

/// The gradients that a backward kernel writes itself, where they are wanted. Those of the keys and
/// values go round the ring, so they are the executor's.
pub(crate) struct KernelGradients<'a, M: ?Sized> {
    pub(crate) q: Option<ViewMut<'a, M>>,
    /// One for each head that the rank computes.
    pub(crate) sinks: Option<&'a mut [f32]>,
    /// Contiguous f32 values in the shape of the bias, from the start of the memory.
    pub(crate) bias: Option<&'a mut M>,
}
