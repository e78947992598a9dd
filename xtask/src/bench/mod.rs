//! Benchmarks. The sides of each are timed in turns, because only a ratio from one run means
//! anything on a shared machine.

mod attention;
mod choice;
mod comm;
mod encryption;
mod llama;
mod transformers;

use std::{fmt, path::PathBuf};

use anyhow::Result;
use clap::ValueEnum;

use crate::{
    python,
    shell::{self, cargo},
};

/// The Python packages that the benchmarks compare with.
const PEERS: &str = "torch numpy transformers onnx onnxruntime";

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The tables to print [default: all but gpu]
    tables: Vec<Table>,
    /// A Python that has the peers; our package is installed in it [default: install one under the target folder]
    #[arg(long)]
    python: Option<PathBuf>,
    /// The folder of llama.cpp's libggml.so [default: leave llama.cpp out]
    #[arg(long, value_name = "FOLDER")]
    ggml: Option<PathBuf>,
    /// A program with the feature wgpu, for the table gpu [default: build one]
    #[arg(long, value_name = "FILE")]
    wgpu_program: Option<PathBuf>,
    /// The dtypes of the tables attention, decoding and targets
    #[arg(long, value_delimiter = ',', default_value = "bf16,f32")]
    dtypes: Vec<Dtype>,
    /// Turns that each side gets at each job
    #[arg(long, default_value = "7", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Dtype {
    Bf16,
    F16,
    F32,
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Table {
    /// Two ranks beside Open MPI and Gloo
    Comm,
    /// Two ranks over TCP, with encryption and without
    Encryption,
    /// One thread beside PyTorch and the core's peak, with a plot
    Attention,
    /// 1 to 512 queries on a long cache, beside PyTorch and the read bandwidth
    Decoding,
    /// The cache: mixed steps, pages, 8 bits, a token's cost, and memory
    Serving,
    /// Ranks, documents, options, a slow link, windows, planning and memory
    Targets,
    /// One thread beside Burn, ONNX Runtime and llama.cpp
    Engines,
    /// Tensors of [batch, tokens, heads, size], read in place, beside contiguous ones
    Views,
    /// Masks of several ranges beside the causal mask and FlexAttention, and how they scale
    Masks,
    /// The Python package beside Rust and beside PyTorch's attention
    Pytorch,
    /// SmolLM2 on two ranks beside plain transformers: its results, and a training step
    Transformers,
    /// What auto chooses on two ranks, against every fixed layout and strategy
    Choice,
    /// The Llama example's losses and tokens beside those of transformers
    LlamaResults,
    /// The same on a tiny random model of each kind that it supports
    LlamaKinds,
    /// Its time and peak memory beside those of transformers
    Llama,
    /// The GPU kernels beside Burn's attention; it needs a Vulkan driver
    Gpu,
}

impl Table {
    /// What Cargo must build for it.
    fn targets(self) -> Option<&'static str> {
        match self {
            Self::Gpu | Self::Serving | Self::Transformers => None,
            // Built with the example, Burn has the features that make its own operations fastest.
            Self::Engines | Self::LlamaResults | Self::LlamaKinds | Self::Llama => {
                Some("-p ring-attention --bin ring-attention --example llama")
            }
            _ => Some("-p ring-attention --bin ring-attention"),
        }
    }
}

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let usual = Table::value_variants().iter().copied().filter(|&table| table != Table::Gpu);
    let tables = if flags.tables.is_empty() { usual.collect() } else { flags.tables.clone() };
    for table in tables {
        if matches!(table, Table::Pytorch | Table::Transformers) {
            python::install(&flags.python()?, python::Profile::Release)?;
        }
        if let Some(targets) = table.targets() {
            shell::run(&mut cargo(&format!("build --locked --release {targets}")))?;
        }
        match table {
            Table::Comm => comm::run(flags)?,
            Table::Encryption => encryption::run(flags)?,
            Table::Attention => attention::kernel::run(flags)?,
            Table::Decoding => attention::decoding::run(flags)?,
            Table::Serving => {
                let example = "run --locked --release -p ring-attention --example serving";
                shell::run(&mut cargo(&format!("{example} -- --rounds {}", flags.rounds)))?;
            }
            Table::Targets => attention::targets::run(flags)?,
            Table::Engines => attention::engines::run(flags)?,
            Table::Views => attention::views::run(flags)?,
            Table::Masks => attention::masks::run(flags)?,
            Table::Pytorch => attention::pytorch::run(flags)?,
            Table::Transformers => transformers::run(flags)?,
            Table::Gpu => attention::gpu::run(flags)?,
            Table::Choice => choice::run(flags)?,
            Table::LlamaResults => llama::results(flags)?,
            Table::LlamaKinds => llama::kinds(flags)?,
            Table::Llama => llama::speed(flags)?,
        }
        println!();
    }
    Ok(())
}

impl Flags {
    fn python(&self) -> Result<PathBuf> {
        let given = self.python.as_ref().map(|python| {
            // A bare name is left for the search path.
            if python.components().count() > 1 {
                shell::root().join(python)
            } else {
                python.clone()
            }
        });
        given.map_or_else(|| shell::python_with("peers-venv", PEERS), Ok)
    }
}

fn program() -> PathBuf {
    shell::target().join("release/ring-attention")
}

/// The least, the median and the greatest.
fn spread(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    [values[0], (values[last / 2] + values[last.div_ceil(2)]) / 2.0, values[last]]
}
