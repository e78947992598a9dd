//! Masks under which a query sees several ranges: their cost for each visible pair, and how they scale.

use anyhow::{Context, Result};

use super::{
    job::{Job, Report},
    turns::alternate,
};
use crate::{
    bench::{Flags, program},
    shell,
};

const TOKENS: usize = 12288;

/// Each with the flags of our program, and its name in `flex_attention.py`.
const MASKS: [(&str, &str, &str); 3] = [
    ("A prefix of 2,048, shared by 8 answers", "--shared-prefix 2048", "shared-prefix"),
    (
        "4 first tokens and a window of 1,024",
        "--causal --window-left 1024 --first-tokens 4",
        "first-tokens",
    ),
    ("12 random blocks of 128 in each row", "--random-blocks 12", "random-blocks"),
];

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let forward = Job { repeat: Some(3), ..Job::new([1, 1], TOKENS, 64) };
    println!(
        "One thread, f32, one head of 64, {TOKENS} tokens. Times are for each visible pair.\n"
    );
    println!(
        "| Mask | With backward, over the causal mask's time | Forward, the same | Forward, speed beside FlexAttention |"
    );
    println!("| --- | --- | --- | --- |");
    let python = flags.python()?;
    for (name, words, flex_name) in MASKS {
        let over_causal = |job: Job| -> Result<_> {
            let sides = alternate(
                flags.rounds,
                [&mut || per_pair(job, words), &mut || per_pair(job.causal(), "")],
            );
            sides.map(|[mask, causal]| mask.over(&causal))
        };
        // On a CPU, FlexAttention has no backward pass.
        let mut flex = || {
            let words = format!("xtask/peers/flex_attention.py {flex_name} {TOKENS}");
            Report::of(&mut shell::command(&python, &words))?.number("seconds_per_pair")
        };
        let [ours, flex] = alternate(flags.rounds, [&mut || per_pair(forward, words), &mut flex])?;
        println!(
            "| {name} | {} | {} | {} |",
            over_causal(forward.backward())?,
            over_causal(forward)?,
            flex.over(&ours)
        );
    }

    println!("\n| Job | Measured |\n| --- | --- |");
    for job in [forward, forward.backward()] {
        let sparse = |tokens| {
            Job { tokens, queries: tokens, ..job }.seconds("--random-blocks 8 --block-size 1")
        };
        let [short, long] =
            alternate(flags.rounds, [&mut || sparse(TOKENS), &mut || sparse(10 * TOKENS)])?;
        let passes = if job.backward { "with backward" } else { "forward" };
        println!(
            "| 8 random keys for each query, {passes}: the time at ten times the tokens | {} |",
            long.over(&short)
        );
    }
    traffic()?;
    for (name, words) in [("First tokens and a window", MASKS[1].1), ("Random blocks", MASKS[2].1)]
    {
        let start = std::time::Instant::now();
        plan(&format!("--tokens 1048576 --ranks 8 {words}"))?;
        println!(
            "| {name}: `plan` for 1,048,576 tokens on 8 ranks | {:.2} s |",
            start.elapsed().as_secs_f64()
        );
    }
    Ok(())
}

/// The seconds for each visible pair of one head.
fn per_pair(job: Job, words: &str) -> Result<f64> {
    let report = job.run(words)?;
    let flops_per_pair = job.head_dim as f64 * if job.backward { 14.0 } else { 4.0 };
    Ok(report.number("seconds")? * flops_per_pair / report.number("flops")?)
}

fn plan(words: &str) -> Result<Report> {
    Report::of(&mut shell::command(program(), &format!("plan --json --heads 1 {words}")))
}

fn traffic() -> Result<()> {
    // Seven ranks each lack the first tokens, and the window before their first query.
    let least = 7.0 * (4.0 + 1024.0) * (2.0 * 64.0 * 4.0);
    for layout in ["contiguous", "auto"] {
        let report = plan(&format!("--tokens 131072 --ranks 8 --layout {layout} {}", MASKS[1].1))?;
        let ranks = report.0["ranks"].as_array().context("no ranks")?;
        let sent: f64 = ranks.iter().filter_map(|rank| rank["bytes_sent"].as_f64()).sum();
        let layout = report.text("layout")?;
        println!(
            "| First tokens and a window, 8 ranks, {layout}: bytes sent over the least possible | {:.2}× |",
            sent / least
        );
    }
    Ok(())
}
