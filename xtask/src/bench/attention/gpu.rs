//! The GPU kernels beside Burn's own attention, on the default wgpu device.

use std::path::Path;

use anyhow::Result;

use super::{
    job::{Job, Report},
    turns::alternate,
};
use crate::{
    bench::{Dtype, Flags, program},
    shell::{self, cargo},
};

/// Lavapipe cannot allocate Burn's scores for more.
const TOKENS: usize = 4096;

pub(crate) fn run(flags: &Flags) -> Result<()> {
    if flags.wgpu_program.is_none() {
        shell::run(&mut cargo("build --locked --release -p ring-attention --features wgpu"))?;
    }
    let program = flags.wgpu_program.clone().unwrap_or_else(program);
    println!("Causal, with backward, 2 heads of 64.\n");
    println!("| Tokens | Dtype | Kernel | Burn, ms | Ours, ms | Ratio |");
    println!("| --- | --- | --- | --- | --- | --- |");
    for dtype in [Dtype::F32, Dtype::F16] {
        let mut kernel = String::new();
        let mut ours = || {
            let report = bench(&program, TOKENS, dtype, "")?;
            kernel = report.text("kernel")?;
            report.number("seconds")
        };
        let mut theirs = || bench(&program, TOKENS, dtype, "--baseline")?.number("seconds");
        let [ours, theirs] = alternate(flags.rounds, [&mut ours, &mut theirs])?;
        println!(
            "| {TOKENS} | {dtype} | {kernel} | {:.0} | {:.0} | {} |",
            1e3 * theirs.median(),
            1e3 * ours.median(),
            theirs.over(&ours),
        );
    }

    println!("\nPeak memory in f32. It is the host's, so a software driver's too.\n");
    println!("| Tokens | Burn, MiB | Ours, MiB |");
    println!("| --- | --- | --- |");
    for tokens in [1024, 2048, 4096, 8192, 16384] {
        let peak = |more| -> Result<String> {
            let bytes = bench(&program, tokens, Dtype::F32, more)?.number("peak_rss_bytes")?;
            Ok(format!("{:.0}", bytes / 1024.0 / 1024.0))
        };
        let theirs = (tokens <= TOKENS).then(|| peak("--baseline")).transpose()?;
        println!("| {tokens} | {} | {} |", theirs.unwrap_or_default(), peak("")?);
    }
    Ok(())
}

fn bench(program: &Path, tokens: usize, dtype: Dtype, more: &str) -> Result<Report> {
    let job = Job { dtype, repeat: Some(1), ..Job::new([2, 2], tokens, 64).causal().backward() };
    Report::of(&mut shell::command(program, &job.words(&format!("--device wgpu {more}"))))
}
