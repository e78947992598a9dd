use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum, builder::RangedU64ValueParser};

use crate::{array::Scalar, comm, file::Order, plan::PlanFlags, ranks::RankFlags};

/// Exact attention over a sequence that is split among ranks.
#[derive(Parser)]
#[command(name = "ring-attention", version)]
pub(crate) struct Program {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Compute attention over the q, k and v of a safetensors file
    Run(RunFlags),
    /// Time attention on seeded random data
    Bench(BenchFlags),
    /// Predict each rank's work, traffic and memory for a job of bench, and its time
    Plan(PlanFlags),
    #[command(flatten)]
    Comm(comm::Command),
    /// Print a script that has a shell complete this program's commands and flags
    Completions(crate::completions::Flags),
}

#[derive(Args)]
pub(crate) struct RunFlags {
    /// A safetensors file with q, k and v, any masks and score options, and grad_out for gradients
    pub(crate) input: PathBuf,
    /// The safetensors file to write, with out, lse and any gradients
    #[arg(long, short, value_name = "OUT")]
    pub(crate) output: PathBuf,
    /// The order of the axes of q, k, v and out
    #[arg(long, default_value = "bhsd")]
    pub(crate) dims: Order,
    /// Recompute samples of every result in f64, and fail if an error is too large
    #[arg(long)]
    pub(crate) check: bool,
    #[command(flatten)]
    pub(crate) job: JobFlags,
    #[command(flatten)]
    pub(crate) ranks: RankFlags,
}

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
    pub(crate) job: JobFlags,
    #[command(flatten)]
    pub(crate) ranks: RankFlags,
}

/// A flag with a value that turns it off. Under its own name, clap would take `Option` to mean that
/// the flag was left out.
type OrOff<T> = Option<T>;

#[derive(Args, Clone)]
#[command(next_help_heading = "What is computed")]
pub(crate) struct JobFlags {
    /// Hide the keys after each query
    #[arg(long)]
    pub(crate) causal: bool,
    /// Hide the keys more than N positions before each query; -1 hides none
    #[arg(long, value_name = "N", default_value = "-1", value_parser = window, allow_negative_numbers = true)]
    pub(crate) window_left: OrOff<usize>,
    /// Hide the keys more than N positions after each query; -1 hides none
    #[arg(long, value_name = "N", default_value = "-1", value_parser = window, allow_negative_numbers = true)]
    pub(crate) window_right: OrOff<usize>,
    /// Multiply q·k by X [default: 1/√(head size)]
    #[arg(long, value_name = "X", value_parser = finite, allow_hyphen_values = true)]
    pub(crate) scale: Option<f32>,
    /// Replace a score s by X·tanh(s/X); 0 is off
    #[arg(long, value_name = "X", default_value = "0", value_parser = softcap, allow_hyphen_values = true)]
    pub(crate) softcap: OrOff<f32>,
    /// Zero each attention weight with probability P
    #[arg(long, value_name = "P", default_value = "0", value_parser = probability, allow_hyphen_values = true)]
    pub(crate) dropout: f32,
    /// The seed of dropout, and of random data
    #[arg(long, value_name = "N", default_value = "0")]
    pub(crate) seed: u64,
    /// Which tokens each rank holds
    #[arg(long, default_value = "auto")]
    pub(crate) layout: LayoutName,
    /// How keys and queries meet
    #[arg(long, default_value = "auto")]
    pub(crate) strategy: StrategyName,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LayoutName {
    Auto,
    Contiguous,
    Zigzag,
    Striped,
    Balanced,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum StrategyName {
    Auto,
    Ring,
    AllGather,
    Ulysses,
    Hybrid,
    PassQ,
}

pub(crate) fn up_to(limit: u64) -> RangedU64ValueParser<usize> {
    (1..=limit).into()
}

fn finite(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|x: &f32| x.is_finite())
        .ok_or("expected a number that is finite in f32")
}

fn window(text: &str) -> Result<OrOff<usize>, &'static str> {
    match text {
        "-1" => Ok(None),
        _ => text.parse().map(Some).or(Err("expected a number of positions, or -1 for no limit")),
    }
}

fn softcap(text: &str) -> Result<OrOff<f32>, &'static str> {
    match text.parse::<f64>() {
        Ok(0.0) => Ok(None),
        Ok(cap) if cap > 0.0 && (cap as f32).is_normal() => Ok(Some(cap as f32)),
        _ => Err("expected a finite number above 0, or 0 for no cap"),
    }
}

fn probability(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|p| (0.0..1.0).contains(p))
        .ok_or("expected a number from 0 to below 1")
}
