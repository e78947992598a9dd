//! `cargo xtask`: what CI runs, and benchmarks beside peers.
#![allow(clippy::print_stdout, clippy::print_stderr)]

mod bench;
mod ci;
mod fuzz;
mod gpu_check;
mod gpu_ci;
mod kernel_gate;
mod package;
mod python;
mod shell;
mod simulate;
mod structure;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Format, clippy, rustdoc, tests and the feature matrix
    Ci(ci::Flags),
    /// Build the Python package's wheel, and lint and test it
    Python(python::Flags),
    /// Time attention and communication beside their peers, in turns
    Bench(bench::Flags),
    /// Fuzz the wire and handshake parsers
    Fuzz(fuzz::Flags),
    /// Build a bundle that checks and times the CUDA kernels on a machine with a GPU and no Rust
    GpuCheck,
    /// Run a command on a simulated NVIDIA GPU
    Simulate(simulate::Flags),
    /// Check the CUDA kernels' machine code and bank conflicts, with no card
    KernelGate,
    /// Package the crates and the Python package, then install and use them outside the checkout
    Package,
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Ci(flags) => ci::run(&flags),
        Task::Python(flags) => python::run(&flags),
        Task::Bench(flags) => bench::run(&flags),
        Task::Fuzz(flags) => fuzz::run(&flags),
        Task::GpuCheck => gpu_check::run(),
        Task::Simulate(flags) => simulate::run(&flags),
        Task::KernelGate => kernel_gate::run(),
        Task::Package => package::run(),
    }
}
