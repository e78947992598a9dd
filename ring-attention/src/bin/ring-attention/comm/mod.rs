//! The commands about communication alone.

mod doctor;

use crate::{failure::Result, ranks::RankFlags};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show what this build and machine can do, and test the links of a job
    Doctor(RankFlags),
}

impl Command {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Doctor(flags) => doctor::doctor(&flags),
        }
    }
}
