//! The flags of every command that starts ranks.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};

use crate::{
    device::DeviceName,
    flags::{seconds, up_to},
};

#[derive(Args)]
#[command(next_help_heading = "Where the ranks come from")]
pub(crate) struct RankFlags {
    /// Start N ranks on this machine [default: 1, or join the job of torchrun, mpirun, srun, or
    /// RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT]
    #[arg(long, value_name = "N", value_parser = up_to(1024), conflicts_with = "peers")]
    pub(crate) ranks: Option<usize>,
    /// How the ranks reach each other
    #[arg(long, default_value = "auto")]
    pub(crate) backend: BackendName,
    /// Compute threads per rank [default: the cores, shared among the ranks on the host]
    #[arg(long, value_name = "N", value_parser = up_to(4096))]
    pub(crate) threads: Option<usize>,
    /// Where the kernel runs
    #[arg(long, default_value = "cpu")]
    pub(crate) device: DeviceName,
    /// Multiply bf16 in f32 on the CPU too, and not on AMX or AVX512-BF16, which round the weights
    #[arg(long)]
    pub(crate) f32_products: bool,
    /// The longest wait for the job to form, or for a peer that shows no sign of life
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub(crate) timeout: Duration,
    /// The longest wait for a rank that is alive but makes no progress
    #[arg(long, value_name = "SECONDS", default_value = "1800", value_parser = seconds)]
    pub(crate) deadline: Duration,
    /// This process's place among --peers, from 0
    #[arg(long, value_name = "R", requires = "peers")]
    pub(crate) rank: Option<usize>,
    /// Join by address, one host:port per rank; @FILE reads one per line
    #[arg(long, value_name = "A,B,…", requires = "rank")]
    pub(crate) peers: Option<String>,
    /// Write a timeline of every rank's compute, transfers and waits, for Perfetto
    #[arg(long, value_name = "FILE", help_heading = "Profiling")]
    pub(crate) trace: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum BackendName {
    /// The fastest that is compiled in and usable
    Auto,
    /// Ranks are threads of this process
    Threads,
    /// One process per rank, over shared memory
    Shm,
    /// One process per rank, over TCP
    Tcp,
    /// One process per rank, each with a GPU, over NCCL
    Nccl,
}
