//! The commands about communication alone.

mod bench;
#[cfg(feature = "nccl")]
mod device;
mod doctor;
mod operations;

use crate::{failure::Result, ranks::RankFlags};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Time a send and receive, or a collective
    BenchComm(bench::Flags),
    /// Show what this build and machine can do, and test the links of a job
    Doctor(RankFlags),
}

impl Command {
    pub(crate) fn rank_flags(&self) -> &RankFlags {
        match self {
            Self::BenchComm(flags) => &flags.ranks,
            Self::Doctor(flags) => flags,
        }
    }

    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::BenchComm(flags) => bench::bench(&flags),
            Self::Doctor(flags) => doctor::doctor(&flags),
        }
    }
}
