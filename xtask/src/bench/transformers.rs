//! A real model under `parallelize` on two ranks of one thread, beside the plain model on two threads.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::{
    Flags,
    llama::{MODEL, long_text},
    spread,
};
use crate::shell;

const SCORED: usize = 8192;
const TRAINED: usize = 4096;

pub(super) fn run(flags: &Flags) -> Result<()> {
    let (python, scratch) = (flags.python()?, TempDir::new()?);
    let text = long_text(&scratch)?;
    let side =
        |ranks, job, tokens| report(&python, ranks, &format!("{job} {MODEL} {tokens}"), &text);

    let (plain, split) = (side(1, "results", SCORED)?, side(2, "results", SCORED)?);
    let (want, got) = (number(&plain, "loss")?, number(&split, "loss")?);
    println!("{MODEL} in f32, with {}\n", plain["versions"].as_str().unwrap_or_default());
    println!("The loss on {SCORED} tokens is {got:.6} on two ranks, and {want:.6} on one process.");
    ensure!((got - want).abs() <= 1e-4, "the losses differ");
    ensure!(plain["ids"] == split["ids"], "{} is not {}", split["ids"], plain["ids"]);
    println!("The next 32 greedy tokens are the same.\n");

    let mut reports = [Vec::new(), Vec::new()];
    for round in 0..flags.rounds as usize {
        for index in [round % 2, 1 - round % 2] {
            reports[index].push(side(index + 1, "step", TRAINED)?);
        }
    }
    println!(
        "| A training step on {TRAINED} tokens | One process | The larger of two ranks | Ratio |"
    );
    println!("| --- | --- | --- | --- |");
    for (name, field, unit) in [
        ("Seconds", "seconds", 1.0),
        ("Saved for the backward pass, MiB", "saved_bytes", f64::from(1 << 20)),
        ("Peak of the process, MiB", "peak_bytes", f64::from(1 << 20)),
    ] {
        let column = |side: usize| -> Result<Vec<_>> {
            reports[side].iter().map(|report| Ok(number(report, field)? / unit)).collect()
        };
        let (plain, split) = (column(0)?, column(1)?);
        let [least, median, most] =
            spread(split.iter().zip(&plain).map(|(own, base)| own / base).collect());
        let [plain, split] = [plain, split].map(|values| spread(values)[1]);
        println!("| {name} | {plain:.1} | {split:.1} | {median:.2}× ({least:.2} to {most:.2}) |");
    }
    Ok(())
}

fn report(python: &Path, ranks: usize, words: &str, text: &Path) -> Result<Value> {
    let launch = match ranks {
        1 => String::new(),
        _ => format!(
            "-m torch.distributed.run --nproc-per-node {ranks} --local-addr 127.0.0.1 \
             --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
        ),
    };
    let mut command =
        shell::command(python, &format!("{launch} xtask/peers/parallel_model.py {words}"));
    command
        .env("OMP_NUM_THREADS", (2 / ranks).to_string())
        .env("HF_HUB_DISABLE_PROGRESS_BARS", "1");
    Ok(serde_json::from_str(&shell::output(command.arg(text))?)?)
}

fn number(report: &Value, field: &str) -> Result<f64> {
    report[field].as_f64().with_context(|| format!("no {field} in {report}"))
}
