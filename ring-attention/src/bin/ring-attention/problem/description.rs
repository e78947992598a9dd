//! The sizes, masks and options of a job.

use std::{collections::BTreeMap, ops::Range};

use ring_attention_engine::{
    Dimensions, Layout, Pattern, Rank, Rates, Sequence, Strategy, Workload, comm_core::Communicator,
};

use super::{
    operand::{Operand, Spec},
    source::Selection,
};
use crate::{
    array::{Array, Scalar},
    failure::{Result, require},
    flags::{JobFlags, LayoutName, StrategyName},
    order::Order,
};

const MAX_EMPTY_TOKENS: usize = 1 << 20;

#[derive(Clone, Default)]
pub(crate) struct Masks {
    pub(crate) cu_seqlens: Option<Vec<usize>>,
    pub(crate) cu_seqlens_k: Option<Vec<usize>>,
    pub(crate) key_lengths: Option<Vec<usize>>,
    pub(crate) query_offset: Option<Vec<i64>>,
    pub(crate) key_ranges: Option<Vec<Vec<Range<usize>>>>,
    pub(crate) patterns: Option<Vec<Pattern>>,
    pub(crate) bidirectional: Option<Vec<Vec<Range<usize>>>>,
    pub(crate) position_ids: Option<Vec<Vec<i64>>>,
    pub(crate) token_ranks: Option<Vec<usize>>,
}

pub(crate) struct Problem {
    pub(crate) dims: Dimensions,
    /// Of q, k and v, as stored.
    pub(crate) dtype: Scalar,
    /// How q, k, v, the output and their gradients lie in a rank's memory.
    pub(crate) order: Order,
    pub(crate) flags: JobFlags,
    pub(crate) masks: Masks,
    pub(crate) operands: BTreeMap<Operand, Spec>,
    pub(crate) max_logits: bool,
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
        require!(
            masks.position_ids.is_none() || masks.cu_seqlens.is_none(),
            "position_ids and cu_seqlens both give the documents: keep one"
        );
        require!(
            masks.token_ranks.is_none() || matches!(flags.layout, LayoutName::Auto),
            "token_ranks and --layout both say where the tokens are: keep one"
        );
        let mut problem = Self {
            dims,
            dtype,
            order: Order::Bhsd,
            flags: flags.clone(),
            masks,
            operands: BTreeMap::new(),
            max_logits: false,
        };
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

    /// What its calls on the CPU are planned with. It is collective the first time.
    pub(crate) fn rates(&self, engine: &Rank) -> ring_attention_engine::Result<Rates> {
        if self.dtype == Scalar::BF16 { engine.cpu_rates() } else { Ok(Rates::CPU) }
    }

    /// The query-key pairs that one job is forecast to compute on this rank, in all its passes.
    /// The job must have been admitted, which is when the ranks compare their rates.
    pub(crate) fn pairs(&self, engine: &Rank) -> u64 {
        let passes = 1 + u64::from(self.has(Operand::GradOut));
        let forecast = self
            .rates(engine)
            .and_then(|rates| self.sequence().forecast(&engine.group().hosts(), rates));
        forecast.map_or(0, |forecast| forecast.ranks[engine.rank()].pairs.saturating_mul(passes))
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
        sequence = maybe(sequence, flags.first_tokens, Sequence::first_tokens);
        sequence = maybe(sequence, flags.chunks, Sequence::chunks);
        sequence = maybe(sequence, flags.prefix_lm, Sequence::prefix_lm);
        sequence = maybe(sequence, masks.bidirectional, Sequence::bidirectional);
        sequence = maybe(sequence, masks.patterns, Sequence::patterns);
        sequence = maybe(sequence, masks.position_ids, Sequence::position_ids);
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
        sequence = sequence.layout(match flags.layout {
            LayoutName::Auto => Layout::Auto,
            LayoutName::Contiguous => Layout::Contiguous,
            LayoutName::Zigzag => Layout::Zigzag,
            LayoutName::Striped => Layout::Striped,
            LayoutName::Balanced => Layout::Balanced,
        });
        maybe(sequence, masks.token_ranks, Sequence::token_ranks)
    }

    fn workload(&self) -> Workload {
        let Dimensions { batch, heads, kv_heads, head_dim, value_dim, .. } = self.dims;
        let workload = Workload::new(heads, head_dim).batch(batch).kv_heads(kv_heads);
        let workload = workload.value_dim(value_dim).dtype(self.dtype.computed().element());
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

    /// The dtype in which an operand is given to the engine. Shares of a gradient are summed before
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
            operand.order(self.order),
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
