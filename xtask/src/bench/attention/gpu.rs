//! The GPU kernels beside Burn's own attention, on the default wgpu device.

use anyhow::Result;

use super::{
    job::{Job, Report},
    turns::alternate,
};
use crate::{
    bench::{Flags, program},
    shell::{self, cargo},
};

pub(crate) fn run(flags: &Flags) -> Result<()> {
    if flags.wgpu_program.is_none() {
        shell::run(&mut cargo("build --locked --release -p ring-attention --features wgpu"))?;
    }
    let program = flags.wgpu_program.clone().unwrap_or_else(program);
    println!(
        "Causal, with backward, 2 heads of 64. Memory is the host's, so a software driver's too.\n"
    );
    println!(
        "| Tokens | Dtype | Kernel | Burn, ms | Ours, ms | Ratio | Peak memory, Burn's and ours |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    for (tokens, dtype) in [(2048, "f32"), (4096, "f32"), (8192, "f32"), (4096, "f16")] {
        let job = Job { repeat: Some(1), ..Job::new([2, 2], tokens, 64).causal().backward() };
        let time = |more: &str, last: &mut Report| {
            let words = job.words(&format!("--device wgpu --dtype {dtype} {more}"));
            *last = Report::of(&mut shell::command(&program, &words))?;
            last.number("seconds")
        };
        let [mut own, mut other] = [(); 2].map(|()| Report(Default::default()));
        let [ours, theirs] = alternate(
            flags.rounds,
            [&mut || time("", &mut own), &mut || time("--baseline", &mut other)],
        )?;
        let peak = |report: &Report| {
            Ok::<_, anyhow::Error>(report.number("peak_rss_bytes")? / 1024.0 / 1024.0)
        };
        println!(
            "| {tokens} | {dtype} | {} | {:.0} | {:.0} | {} | {:.0} and {:.0} MiB |",
            own.text("kernel")?,
            1e3 * theirs.median(),
            1e3 * ours.median(),
            theirs.over(&ours),
            peak(&other)?,
            peak(&own)?
        );
    }
    Ok(())
}
