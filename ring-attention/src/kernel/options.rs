//! What a call does to its scores, checked and in the form that kernels read.
//!
//! Heads and queries are those that the rank computes, which need not be those that it holds.

use burn::tensor::Bytes;
use comm_core::ElementType;

use super::{Precision, Rows};

pub(crate) struct Options<M = Bytes> {
    pub(crate) scale: f32,
    pub(crate) softcap: Option<f32>,
    pub(crate) alibi: Option<Alibi>,
    /// One logit for each head.
    pub(crate) sinks: Option<Vec<f32>>,
    pub(crate) bias: Option<(Dense<M>, Precision)>,
    /// An integer for each element, which on the CPU is a byte.
    pub(crate) visible: Option<Dense<M>>,
    pub(crate) dropout: Option<Dropout>,
}

impl<M> Options<M> {
    /// Whether a score depends on where its key lies in the sequence.
    pub(crate) fn use_positions(&self) -> bool {
        self.alibi.is_some()
            || self.bias.is_some()
            || self.visible.is_some()
            || self.dropout.is_some()
    }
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
pub(crate) struct Dense<M = Bytes> {
    pub(crate) rows: Rows<M>,
    pub(crate) element: ElementType,
    pub(crate) shape: [usize; 4],
    /// Which row each query reads, where the array is put together from those of several ranks.
    pub(crate) lines: Option<Vec<u32>>,
}

impl<M> Dense<M> {
    /// Whether all the keys of a query share one element.
    pub(crate) fn is_flat(&self) -> bool {
        self.shape[3] == 1
    }

    /// The index of a query's first element, and the step from one key to the next.
    #[inline(always)]
    pub(crate) fn row(&self, mut index: [usize; 3]) -> (usize, usize) {
        if let Some(lines) = &self.lines {
            index[2] = lines[index[2]] as usize;
        }
        let along =
            |row, axis: usize| row * self.shape[axis] + index[axis].min(self.shape[axis] - 1);
        ((0..3).fold(0, along) * self.shape[3], usize::from(!self.is_flat()))
    }
}

/// Whether a weight is dropped is a hash of the seed and of its entry, head, query and key, in global
/// positions. Every kernel must use this one: with `[a, b]` from [`query`](Self::query) and `c` from
/// [`key`](Self::key), in wrapping 32-bit arithmetic,
///
/// ```text
/// x = a + c;  x = (x ^ x >> 16) * FACTORS[0];  x = x ^ b;  x = (x ^ x >> 15) * FACTORS[1]
/// ```
///
/// and the weight is dropped if `x < threshold`.
pub(crate) struct Dropout {
    pub(crate) seed: u64,
    pub(crate) threshold: u32,
    /// What the weights that stay are multiplied by.
    pub(crate) boost: f32,
    /// The global number of the first head that this rank computes.
    pub(crate) first_head: usize,
    /// The global position of each query that it computes.
    pub(crate) queries: Vec<u32>,
}

impl Dropout {
    pub(crate) const SPREAD: u32 = 0x9e37_79b9;
    pub(crate) const FACTORS: [u32; 2] = [0x21f0_aaad, 0x735a_2d97];

    pub(crate) fn query(&self, [entry, head, row]: [usize; 3]) -> [u32; 2] {
        let head = self.first_head + head;
        let hash =
            [entry as u64, head as u64, self.queries[row].into()].into_iter().fold(self.seed, mix);
        [hash as u32, (hash >> 32) as u32]
    }

    #[inline(always)]
    pub(crate) fn key(position: u32) -> u32 {
        let x = position.wrapping_mul(Self::SPREAD);
        x ^ x >> 15
    }

    /// Whether the weight of a [`query`](Self::query) on the key at `position` is dropped.
    #[inline(always)]
    pub(crate) fn drops(&self, [a, b]: [u32; 2], position: u32) -> bool {
        let x = a.wrapping_add(Self::key(position));
        let x = (x ^ x >> 16).wrapping_mul(Self::FACTORS[0]) ^ b;
        (x ^ x >> 15).wrapping_mul(Self::FACTORS[1]) < self.threshold
    }
}

/// Folds a word into a hash.
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    let x =
        (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(word).wrapping_add(1);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}
