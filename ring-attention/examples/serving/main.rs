//! The benchmark of the cache, which `cargo xtask bench serving` runs. The sides of each comparison are
//! timed in turns, with one thread on each rank.
#![allow(clippy::print_stdout)]

mod accuracy;
mod memory;
mod model;
mod speed;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Flags {
    /// The tables to print [default: all]
    tables: Vec<Table>,
    /// Turns that each side gets
    #[arg(long, default_value = "7", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// A safetensors file with q, k and v from a model
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/samples/smollm2-256.safetensors"))]
    sample: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    Mixed,
    Long,
    Short,
    Memory,
    Error,
}

fn main() -> Result<()> {
    let Flags { tables, rounds, sample } = Flags::parse();
    for table in if tables.is_empty() { Table::value_variants() } else { &tables } {
        match table {
            Table::Mixed => speed::mixed_step(rounds)?,
            Table::Long => speed::long_cache(rounds)?,
            Table::Short => speed::short_cache(rounds)?,
            Table::Memory => memory::run()?,
            Table::Error => accuracy::run(&sample)?,
        }
        println!();
    }
    Ok(())
}
