//! `cargo xtask`: what CI runs, and benchmarks beside peers.
#![allow(clippy::print_stdout, clippy::print_stderr)]

mod bench;
mod ci;
mod fuzz;
mod gpu_check;
mod gpu_ci;
mod package;
mod shell;
mod simulate;
mod structure;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Format, clippy, rustdoc, tests and the feature matrix
    Ci(ci::Flags),
    /// Time attention and communication beside their peers, in turns
    Bench(bench::Flags),
    /// Fuzz the wire and handshake parsers
    Fuzz(fuzz::Flags),
    /// Build a bundle that checks the kernels and NCCL on a machine with a GPU and no Rust
    GpuCheck,
    /// Build the feature `cuda`, and run its tests on a simulated GPU
    Simulate,
    /// Package the crates, then install the program and use the library outside the checkout
    Package,
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Ci(flags) => ci::run(&flags),
        Task::Bench(flags) => bench::run(&flags),
        Task::Fuzz(flags) => fuzz::run(&flags),
        Task::GpuCheck => gpu_check::run(),
        Task::Simulate => simulate::run(),
        Task::Package => package::run(),
    }
}
