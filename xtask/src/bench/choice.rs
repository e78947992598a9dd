//! What `auto` chooses on two ranks, against every fixed layout and strategy.
//!
//! Every fixed choice is timed once. The fastest few then take turns with `auto`, on fresh timings,
//! because the least of many noisy times is too low.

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
const LAYOUTS: [&str; 4] = ["contiguous", "zigzag", "striped", "balanced"];
/// On two ranks, an all-gather is the ring, and a hybrid is the ring or Ulysses.
const STRATEGIES: [&str; 3] = ["ring", "ulysses", "pass-q"];
const FINALISTS: usize = 2;
/// About how long the repeats of one timing take together.
const SECONDS: f64 = 0.1;

type Choice = [&'static str; 2];

pub(super) fn run(flags: &Flags) -> Result<()> {
    println!("Two ranks of one thread, head size 64\n");
    println!(
        "| Job | `auto` takes | Predicted, ms | Measured, ms | Best fixed | Measured, ms | Ratio |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    let mut worst = 0.0f64;
    for job in JOBS {
        let ask = |command: &str, [layout, strategy]: Choice, repeat: usize| -> Result<Value> {
            let words = format!(
                "{command} --json --ranks 2 --threads 1 --repeat {repeat} --layout {layout} \
                 --strategy {strategy} {job}"
            );
            Ok(serde_json::from_str(&shell::output(&mut shell::command(program(), &words))?)?)
        };
        let seconds = |report: Value| report["seconds"].as_f64().context("no seconds");
        let predict = |choice| seconds(ask("plan", choice, 1)?);
        let time = |choice| {
            let repeat = ((SECONDS / predict(choice)?) as usize).clamp(3, 100);
            seconds(ask("bench", choice, repeat)?)
        };

        let fixed =
            STRATEGIES.iter().flat_map(|&strategy| LAYOUTS.map(|layout| [layout, strategy]));
        let fixed =
            fixed.filter(|&[_, strategy]| strategy != "pass-q" || !job.contains("backward"));
        let mut heats =
            fixed.map(|choice| Ok((time(choice)?, choice))).collect::<Result<Vec<_>>>()?;
        heats.sort_by(|a, b| a.0.total_cmp(&b.0));

        let auto = ["auto"; 2];
        let mut finals: Vec<_> =
            heats[..FINALISTS].iter().map(|&(_, choice)| (choice, Vec::new())).collect();
        let mut of_auto = Vec::new();
        for _ in 0..flags.rounds {
            of_auto.push(time(auto)?);
            for (choice, times) in &mut finals {
                times.push(time(*choice)?);
            }
        }
        let against = |(choice, times): (Choice, Vec<f64>)| {
            let ratios = of_auto.iter().zip(&times).map(|(auto, fixed)| auto / fixed).collect();
            (spread(ratios)[1], spread(times)[1], choice)
        };
        let best = finals.into_iter().map(against).max_by(|a, b| a.0.total_cmp(&b.0));
        let (ratio, of_best, [layout, strategy]) = best.context("no finalist")?;
        worst = worst.max(ratio);

        let chosen = ask("plan", auto, 1)?;
        let name = |field: &str| chosen[field].as_str().context("no choice");
        println!(
            "| `{job}` | {}, {} | {:.2} | {:.2} | {layout}, {strategy} | {:.2} | {ratio:.2} |",
            name("layout")?,
            name("strategy")?,
            1e3 * predict(auto)?,
            1e3 * spread(of_auto)[1],
            1e3 * of_best,
        );
    }
    println!("\nAt worst, `auto` takes {worst:.2} times as long as the best fixed choice.");
    Ok(())
}
