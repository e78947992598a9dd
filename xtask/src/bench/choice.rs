//! What `auto` chooses on two ranks, against every fixed layout and strategy.
//!
//! Every other choice is timed once, and the fastest few then take turns with `auto`. With both cores
//! in use, any other work on the host slows a turn, often by half. So the turns go on until it is clear
//! on which side of the target their ratio lies.

use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Flags, program, spread};
use crate::shell;

const JOBS: [&str; 14] = [
    "--tokens 2048 --heads 4",
    "--tokens 2048 --heads 6 --causal",
    "--tokens 1536 --heads 3 --kv-heads 1 --causal --backward",
    "--tokens 256 --heads 16 --kv-heads 4 --causal --dtype bf16",
    "--tokens 8192 --heads 4 --causal --window-left 255",
    "--tokens 4096 --heads 2 --causal --window-left 511 --backward",
    "--tokens 8192 --heads 4 --causal --documents 32",
    "--document-lengths 2500,40,300,90,700,20,150,296 --heads 3 --causal",
    "--document-lengths 100,1800,60,30,200,50,400,432 --heads 2 --causal --backward",
    "--document-lengths 64,128,1536,64,256,1024 --heads 4 --kv-heads 2 --dtype f16",
    "--tokens 8192 --queries 1 --heads 16 --kv-heads 4 --causal",
    "--tokens 4096 --queries 4 --heads 8 --kv-heads 2 --batch 4 --causal --dtype bf16",
    "--tokens 8192 --queries 128 --heads 8 --kv-heads 2 --causal",
    "--tokens 256 --queries 8192 --heads 4",
];
const LARGE_PLANS: [&str; 3] = [
    "--causal --backward --heads 64",
    "--causal --documents 1000000",
    "--causal --window-left 100 --layout striped",
];
const LAYOUTS: [&str; 4] = ["contiguous", "zigzag", "striped", "balanced"];
/// On two ranks, an all-gather is the ring, and a hybrid is the ring or Ulysses.
const STRATEGIES: [&str; 3] = ["ring", "ulysses", "pass-q"];
const AUTO: Choice = ["auto"; 2];
const TARGET: f64 = 1.1;
const FINALISTS: usize = 2;
/// About how long the repeats of one timing take together.
const SECONDS: f64 = 0.05;

type Choice = [&'static str; 2];

pub(super) fn run(flags: &Flags) -> Result<()> {
    println!("Two ranks of one thread, head size 64\n");
    println!(
        "| Job | `auto` takes | Predicted, ms | Measured, ms | Best other choice | Ratio | Turns |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    let mut worst = 0.0f64;
    for job in JOBS.map(Job) {
        let plan = job.ask("plan", AUTO, 1)?;
        let name = |field: &str| plan[field].as_str().context("no choice");
        let chosen = [name("layout")?, name("strategy")?];

        let mut heats = Vec::new();
        for choice in
            STRATEGIES.iter().flat_map(|&strategy| LAYOUTS.map(|layout| [layout, strategy]))
        {
            if choice != chosen && !(choice[1] == "pass-q" && job.0.contains("--backward")) {
                heats.push((job.time(choice)?, choice));
            }
        }
        heats.sort_by(|a, b| a.0.total_cmp(&b.0));

        let (mut of_auto, mut duels) = (Vec::new(), Vec::new());
        for &(_, rival) in &heats[..FINALISTS] {
            let ratios = job.duel(rival, flags.rounds as usize, &mut of_auto)?;
            duels.push((ratios.len(), spread(ratios)[1], rival));
        }
        let closest = duels.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        let (turns, ratio, rival) = closest.context("no finalist")?;
        worst = worst.max(ratio);
        println!(
            "| `{}` | {} | {:.2} | {:.2} | {} | {ratio:.2} | {turns} |",
            job.0,
            chosen.join(", "),
            1e3 * job.seconds("plan", AUTO, 1)?,
            1e3 * spread(of_auto)[1],
            rival.join(", "),
        );
    }
    println!("\nAt worst, `auto` takes {worst:.2} times as long as the best other choice.");
    time_large_plans()
}

struct Job(&'static str);

impl Job {
    fn ask(&self, command: &str, [layout, strategy]: Choice, repeat: usize) -> Result<Value> {
        let words = format!(
            "{command} --json --ranks 2 --threads 1 --repeat {repeat} --layout {layout} \
             --strategy {strategy} {}",
            self.0
        );
        Ok(serde_json::from_str(&shell::output(&mut shell::command(program(), &words))?)?)
    }

    fn seconds(&self, command: &str, choice: Choice, repeat: usize) -> Result<f64> {
        self.ask(command, choice, repeat)?["seconds"].as_f64().context("no seconds")
    }

    fn time(&self, choice: Choice) -> Result<f64> {
        let repeat = (SECONDS / self.seconds("plan", choice, 1)?) as usize;
        self.seconds("bench", choice, repeat.clamp(2, 100))
    }

    /// The time of `auto` over that of `rival`, in each turn.
    fn duel(&self, rival: Choice, rounds: usize, of_auto: &mut Vec<f64>) -> Result<Vec<f64>> {
        let mut ratios = Vec::new();
        loop {
            let (auto, fixed) = (self.time(AUTO)?, self.time(rival)?);
            of_auto.push(auto);
            ratios.push(auto / fixed);
            // A sign test, at two standard deviations.
            let (turns, over) = (ratios.len(), ratios.iter().filter(|&&x| x > TARGET).count());
            let clear = over.abs_diff(turns - over).pow(2) >= 4 * turns;
            if turns >= rounds && clear || turns >= 5 * rounds {
                return Ok(ratios);
            }
        }
    }
}

fn time_large_plans() -> Result<()> {
    println!("\n| `plan --ranks 1024 --tokens 16777216` | Seconds |\n| --- | --- |");
    for job in LARGE_PLANS {
        let (words, start) = (format!("plan --ranks 1024 --tokens 16777216 {job}"), Instant::now());
        shell::output(&mut shell::command(program(), &words))?;
        println!("| `{job}` | {:.1} |", start.elapsed().as_secs_f64());
    }
    Ok(())
}
