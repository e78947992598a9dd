//! What one core can do at most, as `ring-attention peak` measures it.

use anyhow::Result;

use super::job::Report;
use crate::{bench::program, shell};

fn peak(flags: &str) -> Result<Report> {
    Report::of(&mut shell::command(program(), &format!("peak --json {flags}")))
}

/// Floating-point operations per second, with nothing but fused multiply-adds on registers.
pub(super) fn fma_peak() -> Result<f64> {
    peak("--only fma")?.number("fma_flops_per_second")
}

/// The same for the inner loop of a matrix product.
pub(super) fn product_peak() -> Result<f64> {
    peak("--only product")?.number("product_flops_per_second")
}

/// Bytes per second that are read from a buffer of so many `bytes`.
pub(super) fn read_bandwidth(bytes: usize) -> Result<f64> {
    peak(&format!("--only read --bytes {bytes}"))?.number("read_bytes_per_second")
}
