use std::{num::NonZero, path::PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use ring_attention::{CacheConfig, Quantization};

/// A Llama-family language model with its sequence split among ranks.
#[derive(Parser)]
#[command(name = "llama", version)]
pub(crate) struct Program {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// A folder with config.json, tokenizer.json and safetensors weights, or a name on the Hugging
    /// Face hub
    #[arg(long, global = true, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub(crate) model: String,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) ranks: RankFlags,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Print the mean next-token loss of a text
    Score(Input),
    /// Continue a text, or several at once
    Generate(Generate),
    /// Train on a text, and save the model
    Finetune(Finetune),
}

impl Command {
    pub(crate) fn input(&self) -> &Input {
        match self {
            Self::Score(input)
            | Self::Generate(Generate { input, .. })
            | Self::Finetune(Finetune { input, .. }) => input,
        }
    }
}

#[derive(Args)]
pub(crate) struct Input {
    /// A text file
    pub(crate) file: PathBuf,
    /// Take only the text's first N tokens
    #[arg(long, value_name = "N")]
    pub(crate) tokens: Option<NonZero<usize>>,
    /// Leave out the tokens that the tokenizer adds, such as the beginning-of-text token
    #[arg(long)]
    pub(crate) no_special_tokens: bool,
}

#[derive(Args)]
pub(crate) struct Generate {
    #[command(flatten)]
    pub(crate) input: Input,
    /// Stop after M tokens, if no end-of-text token comes first
    #[arg(long, value_name = "M", default_value = "32")]
    pub(crate) new_tokens: NonZero<usize>,
    /// Further texts to continue, each on its own
    #[arg(value_name = "MORE")]
    more: Vec<PathBuf>,
    /// Work on at most N texts at a time
    #[arg(long, value_name = "N", default_value = "16")]
    pub(crate) batch: NonZero<usize>,
    #[command(flatten)]
    pub(crate) sampling: Sampling,
    #[command(flatten)]
    pub(crate) cache: CacheFlags,
}

impl Generate {
    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.input.file].into_iter().chain(&self.more)
    }
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Sampling")]
pub(crate) struct Sampling {
    /// Draw tokens at this temperature; 0 takes the likeliest
    #[arg(long, value_name = "T", default_value = "0", value_parser = temperature)]
    pub(crate) temperature: f64,
    /// Draw from the K likeliest tokens only
    #[arg(long, value_name = "K", requires = "temperature")]
    pub(crate) top_k: Option<NonZero<usize>>,
    /// Of those, draw from the fewest that have this share of their probability
    #[arg(long, value_name = "P", default_value = "1", value_parser = share, requires = "temperature")]
    pub(crate) top_p: f64,
    /// The seed of the draws
    #[arg(long, value_name = "N", default_value = "0")]
    pub(crate) seed: u64,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "The cache")]
pub(crate) struct CacheFlags {
    /// The most memory for each rank's keys and values; texts that do not fit wait their turn
    #[arg(long, value_name = "MIB", value_parser = rate)]
    cache_mib: Option<f64>,
    /// Store keys and values in 8 bits [default: f32]
    #[arg(long)]
    cache_dtype: Option<CacheDtype>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum CacheDtype {
    Int8,
    Fp8,
}

impl CacheFlags {
    pub(crate) fn apply(&self, config: CacheConfig) -> CacheConfig {
        let budget = self.cache_mib.map(|mib| (mib * f64::from(1 << 20)) as usize);
        let config = budget.into_iter().fold(config, CacheConfig::budget);
        match self.cache_dtype {
            Some(CacheDtype::Int8) => config.quantize(Quantization::Int8),
            Some(CacheDtype::Fp8) => config.quantize(Quantization::Fp8),
            None => config,
        }
    }
}

#[derive(Args)]
pub(crate) struct Finetune {
    #[command(flatten)]
    pub(crate) input: Input,
    /// Steps of Adam, each on all the tokens
    #[arg(long, value_name = "K")]
    pub(crate) steps: NonZero<usize>,
    /// Adam's learning rate
    #[arg(long, value_name = "RATE", default_value = "5e-5", value_parser = rate)]
    pub(crate) learning_rate: f64,
    /// The folder to save the model in; it must be new or empty
    #[arg(long, short, value_name = "FOLDER", default_value = "finetuned")]
    pub(crate) output: PathBuf,
}

#[derive(Args)]
#[command(next_help_heading = "Where the ranks come from")]
pub(crate) struct RankFlags {
    /// Start N ranks on this machine [default: 1, or join the job of a launcher]
    #[arg(long, global = true, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub(crate) ranks: Option<u16>,
    /// How the ranks reach each other
    #[arg(long, global = true, default_value = "auto")]
    pub(crate) backend: BackendName,
    /// Compute threads per rank [default: the cores, shared among the ranks on the host]
    #[arg(long, global = true, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    pub(crate) threads: Option<u16>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum BackendName {
    /// Threads with --ranks; under a launcher, the fastest that is usable
    Auto,
    /// Ranks are threads of this process
    Threads,
    /// One process per rank, over shared memory
    Shm,
    /// One process per rank, over TCP
    Tcp,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse::<f64>().ok();
    rate.filter(|rate| rate.is_finite() && *rate > 0.0).ok_or("expected a number above 0")
}

fn temperature(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|it| (0.0..f64::INFINITY).contains(it))
        .ok_or("expected a number from 0")
}

fn share(text: &str) -> Result<f64, &'static str> {
    rate(text).ok().filter(|&share| share <= 1.0).ok_or("expected a number above 0, up to 1")
}
