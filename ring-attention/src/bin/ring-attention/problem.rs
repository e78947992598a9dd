//! A job as the program knows it, wherever its numbers come from.

use std::ops::Range;

use burn::tensor::Tensor;
use ring_attention::{
    Attention, Dimensions, Layout, RingAttention, Scores, Sequence, comm_core::Communicator,
};

use crate::{
    array::{Array, Float},
    failure::Result,
    flags::{JobFlags, LayoutName},
};

/// The tensors that have a row for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    Q,
    K,
    V,
}

/// Some rows of an operand: these tokens, in rising order, of these entries and heads.
pub(crate) struct Selection<'a> {
    pub(crate) entries: Range<usize>,
    pub(crate) heads: Range<usize>,
    pub(crate) tokens: &'a [usize],
}

/// Supplies any rows of the operands, in the dtype that is computed in.
pub(crate) trait Source {
    fn rows(&self, operand: Operand, selection: &Selection) -> Result<Array>;
}

#[derive(Clone, Default)]
pub(crate) struct Masks {
    pub(crate) cu_seqlens: Option<Vec<usize>>,
    pub(crate) cu_seqlens_k: Option<Vec<usize>>,
    pub(crate) key_lengths: Option<Vec<usize>>,
    pub(crate) query_offset: Option<Vec<i64>>,
    pub(crate) key_ranges: Option<Vec<Vec<Range<usize>>>>,
}

pub(crate) struct Problem {
    pub(crate) dims: Dimensions,
    /// As stored.
    pub(crate) dtype: Float,
    pub(crate) flags: JobFlags,
    pub(crate) masks: Masks,
}

impl Problem {
    pub(crate) fn new(
        dims: Dimensions,
        dtype: Float,
        flags: &JobFlags,
        masks: Masks,
    ) -> Result<Self> {
        let problem = Self { dims, dtype, flags: flags.clone(), masks };
        problem.sequence().check(dims.batch)?;
        Ok(problem)
    }

    pub(crate) fn sequence(&self) -> Sequence {
        fn maybe<T>(
            sequence: Sequence,
            value: Option<T>,
            set: fn(Sequence, T) -> Sequence,
        ) -> Sequence {
            value.into_iter().fold(sequence, set)
        }
        let (flags, masks) = (&self.flags, self.masks.clone());
        let mut sequence = Sequence::new(self.dims.keys).queries(self.dims.queries);
        sequence = if flags.causal { sequence.causal() } else { sequence };
        sequence = maybe(sequence, flags.window_left, Sequence::window_left);
        sequence = maybe(sequence, flags.window_right, Sequence::window_right);
        sequence = maybe(sequence, masks.cu_seqlens, Sequence::documents);
        sequence = maybe(sequence, masks.cu_seqlens_k, Sequence::key_documents);
        sequence = maybe(sequence, masks.key_lengths, Sequence::key_lengths);
        sequence = maybe(sequence, masks.query_offset, Sequence::query_offset);
        sequence = maybe(sequence, masks.key_ranges, Sequence::key_ranges);
        sequence.layout(match flags.layout {
            LayoutName::Auto => Layout::Auto,
            LayoutName::Contiguous => Layout::Contiguous,
            LayoutName::Zigzag => Layout::Zigzag,
            LayoutName::Striped => Layout::Striped,
        })
    }

    pub(crate) fn scores(&self) -> Scores {
        self.flags.scale.into_iter().fold(Scores::new(), Scores::scale)
    }

    /// An operand's `[batch, heads, tokens, columns]`.
    pub(crate) fn shape(&self, operand: Operand) -> [usize; 4] {
        let dims = &self.dims;
        match operand {
            Operand::Q => [dims.batch, dims.heads, dims.queries, dims.head_dim],
            Operand::K => [dims.batch, dims.kv_heads, dims.keys, dims.head_dim],
            Operand::V => [dims.batch, dims.kv_heads, dims.keys, dims.value_dim],
        }
    }

    /// Zeros in the shape of a selection.
    pub(crate) fn zeros(&self, operand: Operand, rows: &Selection) -> Result<Array> {
        let shape =
            [rows.entries.len(), rows.heads.len(), rows.tokens.len(), self.shape(operand)[3]];
        Array::zeros(self.dtype.computed(), shape)
    }

    /// This rank's q, k and v.
    pub(crate) fn load(
        &self,
        source: &impl Source,
        attention: &Attention,
    ) -> Result<[Tensor<4>; 3]> {
        let shard = |operand, tokens: &[usize]| {
            let [batch, heads, ..] = self.shape(operand);
            let rows =
                source.rows(operand, &Selection { entries: 0..batch, heads: 0..heads, tokens });
            rows.map(Array::into_tensor)
        };
        let keys = attention.key_positions();
        Ok([
            shard(Operand::Q, &attention.positions())?,
            shard(Operand::K, &keys)?,
            shard(Operand::V, &keys)?,
        ])
    }

    /// The sizes, in words.
    pub(crate) fn describe(&self) -> String {
        let Dimensions { batch, heads, kv_heads, queries, keys, head_dim, value_dim, .. } =
            self.dims;
        let values =
            if value_dim == head_dim { String::new() } else { format!(" (values {value_dim})") };
        let (dtype, causal) = (self.dtype, if self.flags.causal { ", causal" } else { "" });
        format!(
            "batch {batch}, {queries} queries, {keys} keys, {heads} heads over {kv_heads} K/V heads, \
             head size {head_dim}{values}, {dtype}{causal}"
        )
    }
}

/// What runs where, in words.
pub(crate) fn placement(ring: &RingAttention, attention: &Attention) -> String {
    let count = |n: usize, noun: &str| format!("{n} {noun}{}", if n == 1 { "" } else { "s" });
    format!(
        "{} over {}, {} layout, ring strategy, {} kernel on {} each",
        count(ring.world_size(), "rank"),
        ring.group().backend(),
        attention.layout(),
        ring.kernel(),
        count(ring.threads(), "CPU thread"),
    )
}
