//! The commands, and which module runs each.

use clap::{CommandFactory, Parser, Subcommand};

use crate::{
    bench::{self, BenchFlags},
    comm, completions,
    failure::Result,
    peak,
    plan::{self, PlanFlags},
    ranks::RankFlags,
    run::{self, RunFlags},
};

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
    /// Measure the most that one core can do: multiply-adds, a matrix product and reading memory
    Peak(peak::Flags),
    /// Print a script that has a shell complete this program's commands and flags
    Completions(completions::Flags),
}

impl Command {
    /// `None` for a command that starts no ranks.
    pub(crate) fn rank_flags(&self) -> Option<&RankFlags> {
        match self {
            Self::Run(flags) => Some(&flags.ranks),
            Self::Bench(flags) => Some(&flags.ranks),
            Self::Comm(command) => Some(command.rank_flags()),
            Self::Plan(_) | Self::Peak(_) | Self::Completions(_) => None,
        }
    }

    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Run(flags) => run::run(&flags),
            Self::Bench(flags) => bench::bench(&flags),
            Self::Plan(flags) => plan::plan(&flags),
            Self::Comm(command) => command.run(),
            Self::Peak(flags) => peak::peak(&flags),
            Self::Completions(flags) => completions::print(&flags, Program::command()),
        }
    }
}
