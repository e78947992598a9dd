//! The flags of `bench`, and the job that they describe.

use clap::{Args, ValueEnum};
use ring_attention_engine::Dimensions;

use super::masks::MaskFlags;
use crate::{
    array::Scalar,
    failure::Result,
    flags::{JobFlags, up_to},
    order::Order,
    problem::{Masks, Operand, Problem},
    ranks::RankFlags,
};

#[derive(Args)]
pub(crate) struct BenchFlags {
    /// Keys in the sequence [default: 4096, or the sum of --document-lengths]
    #[arg(long, value_name = "N")]
    pub(crate) tokens: Option<usize>,
    /// Queries; 1 is a decoding step [default: as many as tokens]
    #[arg(long, value_name = "N")]
    pub(crate) queries: Option<usize>,
    /// Entries in the batch
    #[arg(long, value_name = "N", default_value = "1", value_parser = up_to(1 << 24))]
    pub(crate) batch: usize,
    /// Query heads
    #[arg(long, value_name = "N", default_value = "8")]
    pub(crate) heads: usize,
    /// Key and value heads [default: as many as query heads]
    #[arg(long, value_name = "N")]
    pub(crate) kv_heads: Option<usize>,
    /// The size of a head
    #[arg(long, value_name = "N", default_value = "64")]
    pub(crate) head_dim: usize,
    /// The type of q, k and v
    #[arg(long, default_value = "f32")]
    pub(crate) dtype: Scalar,
    /// The order of the axes of q, k, v, out and their gradients in memory
    #[arg(long, default_value = "bhsd")]
    dims: DimsName,
    /// Pack so many documents of equal length
    #[arg(long, value_name = "N", value_parser = up_to(1 << 24))]
    pub(crate) documents: Option<usize>,
    /// Pack documents of these lengths
    #[arg(long, value_name = "A,B,…", value_delimiter = ',', conflicts_with_all = ["documents", "queries"])]
    pub(crate) document_lengths: Option<Vec<usize>>,
    /// Also run the backward pass
    #[arg(long)]
    pub(crate) backward: bool,
    /// Give each head an ALiBi slope
    #[arg(long)]
    pub(crate) alibi: bool,
    /// Give each head a sink
    #[arg(long)]
    pub(crate) sinks: bool,
    /// Time Burn's own attention instead, on one rank
    #[arg(long)]
    pub(crate) baseline: bool,
    /// Timed calls, after one warm-up
    #[arg(long, value_name = "N", default_value = "5", value_parser = up_to(1_000_000))]
    pub(crate) repeat: usize,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    masks: MaskFlags,
    #[command(flatten)]
    pub(crate) job: JobFlags,
    #[command(flatten)]
    pub(crate) ranks: RankFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum DimsName {
    /// [batch, heads, tokens, head size]
    Bhsd,
    /// [batch, tokens, heads, head size], read and written in place
    Bshd,
}

impl BenchFlags {
    pub(crate) fn problem(&self) -> Result<Problem> {
        let ends = |lengths: &Vec<usize>| {
            let add = |end: &mut usize, &length| {
                *end = end.saturating_add(length);
                Some(*end)
            };
            [0].iter().chain(lengths).scan(0, add).collect::<Vec<_>>()
        };
        let listed = self.document_lengths.as_ref().map(ends);
        let keys =
            self.tokens.or(listed.as_ref().and_then(|ends| ends.last().copied())).unwrap_or(4096);
        let queries = self.queries.unwrap_or(keys);
        let kv = [self.batch, self.kv_heads.unwrap_or(self.heads), keys, self.head_dim];
        let dims = Dimensions::new([self.batch, self.heads, queries, self.head_dim], kv, kv)?;
        let even = |tokens: usize| {
            let count = self.documents? as u128;
            Some((0..=count).map(|number| (number * tokens as u128 / count) as usize).collect())
        };
        let masks = Masks {
            cu_seqlens: listed.or(even(queries)),
            cu_seqlens_k: even(keys),
            ..self.masks.masks(queries, keys, self.job.seed)?
        };
        let mut problem = Problem::new(dims, self.dtype, &self.job, masks)?;
        problem.order = match self.dims {
            DimsName::Bhsd => Order::Bhsd,
            DimsName::Bshd => Order::Bshd,
        };
        let extras = [
            (Operand::GradOut, self.backward),
            (Operand::AlibiSlopes, self.alibi),
            (Operand::Sinks, self.sinks),
        ];
        extras.into_iter().filter(|&(_, on)| on).for_each(|(operand, _)| problem.add(operand));
        Ok(problem)
    }
}
