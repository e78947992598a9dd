//! Our attention beside PyTorch's.

use std::{
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, ChildStdout, Stdio},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Flags, program, spread};
use crate::shell;

const TOKENS: usize = 4096;
const HEADS: usize = 8;
/// Timed calls in a turn, after a warm-up. The turn's time is their median.
const REPEAT: usize = 3;

#[derive(Clone, Copy)]
struct Job {
    head_dim: usize,
    causal: bool,
    backward: bool,
}

pub(super) fn run(flags: &Flags) -> Result<()> {
    let mut torch = Torch::start(&flags.python()?)?;

    println!("f32, one thread, {HEADS} heads, {TOKENS} tokens, beside PyTorch {}\n", torch.line()?);
    println!(
        "| Head size | Mask | Passes | Kernel | Ours, GFLOP/s | PyTorch, GFLOP/s | Ratio (least to most) |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    let shapes = [(64, false), (64, true), (128, false), (128, true)];
    for (backward, (head_dim, causal)) in
        [false, true].into_iter().flat_map(|b| shapes.map(|s| (b, s)))
    {
        let job = Job { head_dim, causal, backward };
        let (mut ours, mut theirs, mut report) = (Vec::new(), Vec::new(), Value::Null);
        for _ in 0..flags.rounds {
            report = job.time_ours()?;
            ours.push(report["seconds"].as_f64().context("no seconds")?);
            theirs.push(torch.time(job)?);
        }
        let ratios = spread(theirs.iter().zip(&ours).map(|(theirs, ours)| theirs / ours).collect());
        let gflop = report["flops"].as_f64().context("no flops")? / 1e9;
        println!(
            "| {head_dim} | {} | {} | {} | {:.1} | {:.1} | {:.2}× ({:.2} to {:.2}) |",
            if causal { "causal" } else { "none" },
            if backward { "both" } else { "forward" },
            report["kernel"].as_str().context("no kernel")?,
            gflop / spread(ours)[1],
            gflop / spread(theirs)[1],
            ratios[1],
            ratios[0],
            ratios[2],
        );
    }
    torch.stop()
}

impl Job {
    fn time_ours(self) -> Result<Value> {
        let (head_dim, causal) = (self.head_dim, if self.causal { "--causal" } else { "" });
        let backward = if self.backward { "--backward" } else { "" };
        let words = format!(
            "bench --json --threads 1 --tokens {TOKENS} --heads {HEADS} --repeat {REPEAT} \
             --head-dim {head_dim} {causal} {backward}"
        );
        Ok(serde_json::from_str(&shell::output(&mut shell::command(program(), &words))?)?)
    }
}

/// A Python process that sleeps until it is given a job.
struct Torch {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Torch {
    fn start(python: &Path) -> Result<Self> {
        let mut command = shell::command(python, "xtask/peers/torch_attention.py");
        let mut process = (command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn())
            .with_context(|| format!("cannot start {}", python.display()))?;
        let answers = BufReader::new(process.stdout.take().context("no stdout")?);
        Ok(Self { process, answers })
    }

    fn line(&mut self) -> Result<String> {
        Ok((&mut self.answers).lines().next().context("PyTorch's process ended")??)
    }

    fn time(&mut self, Job { head_dim, causal, backward }: Job) -> Result<f64> {
        let job = json!({"shape": [1, HEADS, TOKENS, head_dim], "causal": causal, "backward": backward, "repeat": REPEAT});
        writeln!(self.process.stdin.as_ref().context("no stdin")?, "{job}")?;
        Ok(self.line()?.parse()?)
    }

    fn stop(mut self) -> Result<()> {
        Ok(self.process.wait().map(drop)?)
    }
}
