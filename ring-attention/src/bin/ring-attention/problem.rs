//! A job as the program knows it, wherever its numbers come from.

use std::{collections::BTreeMap, ops::Range};

use burn::tensor::Device;
use ring_attention::{
    Attention, Dimensions, Layout, Rates, RingAttention, Sequence, Strategy, Workload,
    comm_core::Communicator,
};

use crate::{
    array::{Array, Scalar},
    failure::{Result, require},
    flags::{JobFlags, LayoutName, StrategyName},
    job::Ran,
    ranks::device,
};

const MAX_EMPTY_TOKENS: usize = 1 << 20;

/// The tensors that are read as `[batch, heads, tokens, columns]`, with 1 for an axis that they lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Operand {
    Q,
    K,
    V,
    Sinks,
    Bias,
    AlibiSlopes,
    Visible,
    GradOut,
    GradLse,
}

impl Operand {
    pub(crate) const ALL: [Self; 9] = {
        use Operand::*;
        [Q, K, V, Sinks, Bias, AlibiSlopes, Visible, GradOut, GradLse]
    };

    pub(crate) fn name(self) -> &'static str {
        ["q", "k", "v", "sinks", "bias", "alibi_slopes", "visible", "grad_out", "grad_lse"]
            [self as usize]
    }

    /// Whether its tokens are keys.
    pub(crate) fn of_keys(self) -> bool {
        matches!(self, Self::K | Self::V)
    }
}

/// An operand's shape and dtype, as stored.
#[derive(Clone, Copy)]
pub(crate) struct Spec {
    pub(crate) shape: [usize; 4],
    pub(crate) dtype: Scalar,
}

impl Spec {
    /// In f64, which no product of sizes overflows.
    pub(crate) fn bytes(self) -> f64 {
        self.shape.iter().map(|&axis| axis as f64).product::<f64>() * self.dtype.size() as f64
    }
}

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

/// Where one rank's tokens lie in the sequence, in rising order.
pub(crate) struct Positions {
    pub(crate) queries: Vec<usize>,
    pub(crate) keys: Vec<usize>,
}

impl Positions {
    pub(crate) fn new(attention: &Attention) -> Self {
        Self { queries: attention.positions(), keys: attention.key_positions() }
    }

    /// Those of the rank's rows of an operand.
    pub(crate) fn of(&self, problem: &Problem, operand: Operand) -> &[usize] {
        match operand {
            _ if operand.of_keys() => &self.keys,
            _ if problem.is_whole(operand) => &[0],
            _ => &self.queries,
        }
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
    /// Of q, k and v, as stored.
    pub(crate) dtype: Scalar,
    pub(crate) flags: JobFlags,
    pub(crate) masks: Masks,
    pub(crate) operands: BTreeMap<Operand, Spec>,
}

impl Problem {
    /// With q, k and v as its only operands.
    pub(crate) fn new(
        dims: Dimensions,
        dtype: Scalar,
        flags: &JobFlags,
        masks: Masks,
    ) -> Result<Self> {
        // Planning takes time and memory for each token, which in an empty batch no data backs.
        let tokens = dims.queries.max(dims.keys);
        require!(
            dims.batch > 0 || tokens <= MAX_EMPTY_TOKENS,
            "q has a batch of 0 with {tokens} tokens, and an empty batch may have \
             {MAX_EMPTY_TOKENS} at most"
        );
        let mut problem =
            Self { dims, dtype, flags: flags.clone(), masks, operands: BTreeMap::new() };
        [Operand::Q, Operand::K, Operand::V].into_iter().for_each(|operand| problem.add(operand));
        problem.sequence().check(dims.batch)?;
        Ok(problem)
    }

    /// Adds an operand with its full shape, in the dtype of q.
    pub(crate) fn add(&mut self, operand: Operand) {
        self.operands.insert(operand, Spec { shape: self.full_shape(operand), dtype: self.dtype });
    }

    pub(crate) fn has(&self, operand: Operand) -> bool {
        self.operands.contains_key(&operand)
    }

    /// The query-key pairs that one job is forecast to compute on this rank, in all its passes.
    pub(crate) fn pairs(&self, ring: &RingAttention) -> u64 {
        let passes = 1 + u64::from(self.has(Operand::GradOut));
        let forecast = self.sequence().forecast(&ring.group().hosts(), Rates::default());
        forecast.map_or(0, |forecast| forecast.ranks[ring.rank()].pairs.saturating_mul(passes))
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
        sequence = sequence.workload(self.workload()).strategy(match flags.strategy {
            StrategyName::Auto => Strategy::Auto,
            StrategyName::Ring => Strategy::Ring,
            StrategyName::AllGather => Strategy::AllGather,
            StrategyName::Ulysses => Strategy::Ulysses,
            StrategyName::Hybrid => Strategy::Hybrid,
            StrategyName::PassQ => Strategy::PassQ,
        });
        sequence.layout(match flags.layout {
            LayoutName::Auto => Layout::Auto,
            LayoutName::Contiguous => Layout::Contiguous,
            LayoutName::Zigzag => Layout::Zigzag,
            LayoutName::Striped => Layout::Striped,
            LayoutName::Balanced => Layout::Balanced,
        })
    }

    fn workload(&self) -> Workload {
        let Dimensions { batch, heads, kv_heads, head_dim, value_dim, .. } = self.dims;
        let workload = Workload::new(heads, head_dim).batch(batch).kv_heads(kv_heads);
        let workload = workload.value_dim(value_dim).dtype(self.dtype.computed().burn());
        if self.has(Operand::GradOut) { workload.backward() } else { workload }
    }

    /// An operand's shape if none of its axes is broadcast.
    pub(crate) fn full_shape(&self, operand: Operand) -> [usize; 4] {
        let Dimensions { batch, heads, kv_heads, queries, keys, head_dim, value_dim, .. } =
            self.dims;
        match operand {
            Operand::Q => [batch, heads, queries, head_dim],
            Operand::K => [batch, kv_heads, keys, head_dim],
            Operand::V => [batch, kv_heads, keys, value_dim],
            Operand::Sinks | Operand::AlibiSlopes => [1, 1, 1, heads],
            Operand::Bias | Operand::Visible => [batch, heads, queries, keys],
            Operand::GradOut => [batch, heads, queries, value_dim],
            Operand::GradLse => [batch, heads, queries, 1],
        }
    }

    /// Whether every rank holds all of an operand, and so has a share of its gradient.
    pub(crate) fn is_whole(&self, operand: Operand) -> bool {
        use Operand::{AlibiSlopes, Bias, Sinks, Visible};
        matches!(operand, Sinks | AlibiSlopes | Bias | Visible)
            && self.operands[&operand].shape[2] == 1
    }

    /// The dtype in which an operand is given to the library. Shares of a gradient are summed before
    /// they are rounded.
    pub(crate) fn computed(&self, operand: Operand) -> Scalar {
        match self.operands[&operand].dtype.computed() {
            _ if operand == Operand::Visible => Scalar::Bool,
            _ if self.is_whole(operand) || operand == Operand::GradLse => Scalar::F32,
            dtype => dtype,
        }
    }

    /// The operands that the job computes a gradient of.
    pub(crate) fn differentiated(&self) -> impl Iterator<Item = Operand> {
        use Operand::{Bias, GradOut, K, Q, Sinks, V};
        [Q, K, V, Sinks, Bias].into_iter().filter(|&operand| self.has(GradOut) && self.has(operand))
    }

    /// The shape and dtype of each result, as it is written.
    pub(crate) fn outputs(&self) -> impl Iterator<Item = Spec> {
        let out = Spec { shape: self.full_shape(Operand::GradOut), dtype: self.dtype };
        let lse = Spec { shape: self.full_shape(Operand::GradLse), dtype: Scalar::F32 };
        [out, lse].into_iter().chain(self.differentiated().map(|operand| self.operands[&operand]))
    }

    /// Zeros in the shape of a selection.
    pub(crate) fn zeros(&self, operand: Operand, rows: &Selection) -> Result<Array> {
        let columns = self.operands[&operand].shape[3];
        Array::zeros(
            self.computed(operand),
            [rows.entries.len(), rows.heads.len(), rows.tokens.len(), columns],
        )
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
pub(crate) fn placement(
    ring: &RingAttention,
    (attention, device): (&Attention, &Device),
    Ran { strategy, kernel }: Ran,
) -> String {
    let count = |n: usize, noun: &str| format!("{n} {noun}{}", if n == 1 { "" } else { "s" });
    let processor = match *device == Device::flex() {
        true => format!("{} each", count(ring.threads(), "CPU thread")),
        false => device::name(device),
    };
    format!(
        "{} over {}, {} layout, {strategy} strategy, {kernel} kernel on {processor}",
        count(ring.world_size(), "rank"),
        ring.group().backend(),
        attention.layout(),
    )
}
