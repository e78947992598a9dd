//! The sizes of a call.

use super::kv::Kv;
use crate::error::{Result, require};

/// The sizes of a call, read from the shapes of `q`, `k` and `v`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dimensions {
    /// Entries in the batch.
    pub batch: usize,
    /// Heads of `q`.
    pub heads: usize,
    /// Heads of `k` and `v`. Query head `h` uses K/V head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    /// Tokens of `q`.
    pub queries: usize,
    /// Tokens of `k` and `v`.
    pub keys: usize,
    /// The size of a head of `q` and `k`.
    pub head_dim: usize,
    /// The size of a head of `v` and of the output.
    pub value_dim: usize,
}

impl Dimensions {
    /// The largest head size.
    pub(crate) const MAX_HEAD_DIM: usize = 1024;
    /// The most heads in all: the batch size times the heads of `q`.
    pub const MAX_HEADS: usize = 1 << 24;

    /// Checks that three shapes, each `[batch, heads, tokens, head size]`, fit together.
    pub fn new(q: [usize; 4], k: [usize; 4], v: [usize; 4]) -> Result<Self> {
        let [batch, heads, queries, head_dim] = q;
        let [_, kv_heads, keys, k_dim] = k;
        let [_, v_heads, values, value_dim] = v;
        for (name, [given, ..]) in [("k", k), ("v", v)] {
            require!(given == batch, "{name} has a batch of {given}, but q has one of {batch}");
        }
        require!(heads > 0, "q has no heads");
        require!(
            kv_heads > 0 && heads % kv_heads == 0,
            "k has {kv_heads} heads, which does not divide the {heads} heads of q"
        );
        require!(v_heads == kv_heads, "v has {v_heads} heads, but k has {kv_heads}");
        require!(values == keys, "v has {values} tokens, but k has {keys}");
        require!(k_dim == head_dim, "k has a head size of {k_dim}, but q has one of {head_dim}");
        for (name, size) in [("q", head_dim), ("v", value_dim)] {
            let limit = Self::MAX_HEAD_DIM;
            require!(
                (1..=limit).contains(&size),
                "{name} has a head size of {size}, not 1 to {limit}"
            );
        }
        let limit = Self::MAX_HEADS;
        require!(
            batch.max(1).saturating_mul(heads) <= limit,
            "q has {batch} × {heads} heads, past the limit of {limit}"
        );
        Ok(Self { batch, heads, kv_heads, queries, keys, head_dim, value_dim })
    }

    /// The columns of a key, and of a value.
    pub(crate) fn kv_columns(&self) -> Kv<usize> {
        Kv { k: self.head_dim, v: self.value_dim }
    }

    /// The shape of an array that has a row of `columns` elements for each query.
    pub(crate) fn per_query(&self, columns: usize) -> [usize; 4] {
        [self.batch, self.heads, self.queries, columns]
    }

    /// Query heads per K/V head.
    pub(crate) fn heads_per_kv(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The number of K/V heads in the whole batch. Each is a pair of a batch entry and a K/V head,
    /// and they are numbered entry by entry.
    pub(crate) fn all_kv_heads(&self) -> usize {
        self.batch * self.kv_heads
    }
}
