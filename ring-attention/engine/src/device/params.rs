//! A call's arguments, checked and in the form that kernels read.
//!
//! Heads and queries are those that the rank computes, which need not be those that it holds.

use super::view::View;
use crate::{
    device::Geometry,
    spec::{Dimensions, Dropout, Precision, Quantization},
};

/// What both passes of a call work on.
pub(crate) struct Params<'a, M: ?Sized> {
    pub(crate) dims: Dimensions,
    pub(crate) precision: Precision,
    pub(crate) q: View<'a, M>,
    pub(crate) scores: &'a ScoreTables,
    pub(crate) bias: Option<Dense<'a, M>>,
    /// It has an integer for each element, and 0 hides the key.
    pub(crate) visible: Option<Dense<'a, M>>,
    /// Whether the rank's own block is [paged](super::HeadRows::pages).
    #[cfg_attr(not(feature = "cuda-kernels"), allow(dead_code))]
    pub(crate) is_cached: bool,
    /// How keys and values are stored, unless that is in the dtype of q. Only a forward pass has it.
    pub(crate) quantization: Option<Quantization>,
    /// The rows of queries, after the first, at which another sequence of a packed step starts. They
    /// rise. Queries on either side of one share no key, so a tile gains nothing by having both.
    pub(crate) cuts: &'a [usize],
}

// Deriving these would ask the same of the memory.
impl<M: ?Sized> Copy for Params<'_, M> {}

impl<M: ?Sized> Clone for Params<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M: ?Sized> Copy for Dense<'_, M> {}

impl<M: ?Sized> Clone for Dense<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M: ?Sized> Params<'_, M> {
    /// Whether a score depends on where its key lies in the sequence.
    pub(crate) fn use_positions(&self) -> bool {
        let ScoreTables { alibi, dropout, .. } = self.scores;
        alibi.is_some() || dropout.is_some() || self.bias.is_some() || self.visible.is_some()
    }
}

/// The score options that lie in host memory.
pub(crate) struct ScoreTables {
    pub(crate) scale: f32,
    pub(crate) softcap: Option<f32>,
    pub(crate) alibi: Option<Alibi>,
    /// One logit for each head.
    pub(crate) sinks: Option<Vec<f32>>,
    pub(crate) dropout: Option<Dropout>,
    /// Whether the maximum of a running state must be the largest score, and not just near it.
    pub(crate) exact_maxima: bool,
}

pub(crate) struct Alibi {
    /// One for each head: one list, or one for each batch entry.
    pub(crate) slopes: Vec<Vec<f32>>,
    /// The key position of each of this rank's queries, likewise.
    pub(crate) places: Vec<Vec<i32>>,
}

impl Alibi {
    /// A query's slope and its key position.
    #[inline(always)]
    pub(crate) fn query(&self, [entry, head, row]: [usize; 3]) -> (f32, i32) {
        let list = |lists: usize| entry.min(lists - 1);
        (self.slopes[list(self.slopes.len())][head], self.places[list(self.places.len())][row])
    }
}

/// An array that broadcasts to `[batch, heads, this rank's queries, all keys]`.
pub(crate) struct Dense<'a, M: ?Sized> {
    pub(crate) view: View<'a, M>,
    /// Which row each query reads, where the array is put together from those of several ranks.
    pub(crate) rows: Option<&'a [u32]>,
}

impl<M: ?Sized> Dense<'_, M> {
    /// Whether all the keys of a query share one element.
    pub(crate) fn is_flat(&self) -> bool {
        self.view.shape()[3] == 1
    }

    /// The elements from one key's to the next one's.
    #[inline(always)]
    pub(crate) fn key_step(&self) -> usize {
        usize::from(!self.is_flat())
    }

    /// The first element of the query at `[entry, head, row]`.
    #[inline(always)]
    pub(crate) fn start(&self, query: [usize; 3]) -> usize {
        self.view.geometry.start(self.index(query))
    }

    /// The same in the array's gradient, which is contiguous.
    #[inline(always)]
    pub(crate) fn gradient_start(&self, query: [usize; 3]) -> usize {
        Geometry::contiguous(self.view.dtype(), self.view.shape()).start(self.index(query))
    }

    #[inline(always)]
    fn index(&self, [entry, head, row]: [usize; 3]) -> [usize; 3] {
        [entry, head, self.rows.map_or(row, |rows| rows[row] as usize)]
    }
}
