//! `ring-attention peak`.

use clap::{Args, ValueEnum};
use ring_attention_engine::{Rank, comm_core::Group, support};
use serde_json::json;

use crate::{console, failure::Result, flags, memory};

#[derive(Args)]
pub(crate) struct Flags {
    /// The rates to measure
    #[arg(long, value_name = "A,B,…", value_delimiter = ',', default_value = "fma,product,read")]
    only: Vec<Limit>,
    /// The size of the buffer that is read, with KiB, MiB or GiB if you like
    #[arg(long, value_name = "N", default_value = "256MiB", value_parser = buffer_size)]
    bytes: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Limit {
    /// Fused multiply-adds on registers
    Fma,
    /// The inner loop of a matrix product, with its factors in the nearest cache
    Product,
    /// Reading a buffer from end to end
    Read,
}

fn buffer_size(text: &str) -> std::result::Result<usize, &'static str> {
    flags::bytes(text).filter(|&bytes| bytes >= 4096).ok_or("expected a size of 4KiB or more")
}

pub(crate) fn peak(flags: &Flags) -> Result<()> {
    let wanted = |limit| flags.only.contains(&limit);
    if wanted(Limit::Read) {
        memory::admit_reading("the buffer", flags.bytes as f64)?;
    }
    let kernel = Rank::builder().communicator(&Group::solo()).threads(1).build()?.cpu().kernel();
    let mut report = json!({"kernel": kernel});
    let mut lines = vec![format!("kernel   {kernel}, on one core")];
    let mut add = |name: &str, field: &str, rate: f64, unit: &str| {
        report[field] = rate.into();
        lines.push(format!("{name:9}{:.1} {unit}", rate / 1e9));
    };
    if wanted(Limit::Fma) {
        add("fma", "fma_flops_per_second", support::fma_peak(), "GFLOP/s");
    }
    if wanted(Limit::Product) {
        add("product", "product_flops_per_second", support::product_peak(), "GFLOP/s");
    }
    if wanted(Limit::Read) {
        let unit = format!("GB/s, from {}", console::size(flags.bytes as f64));
        add("read", "read_bytes_per_second", support::read_bandwidth(flags.bytes)?, &unit);
    }
    console::print(&if flags.json { report.to_string() } else { lines.join("\n") })
}
