//! The time and memory of scoring a long text on two cores.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    MODEL,
    side::{Sides, number},
};
use crate::bench::spread;

const TOKENS: usize = 8192;

pub(super) fn compare(sides: &Sides, rounds: u32) -> Result<()> {
    let ours = |backend| {
        let words = format!("score --tokens {TOKENS} --ranks 2 --threads 1 --backend {backend}");
        sides.ours(MODEL.as_ref(), &words, None)
    };
    // A new process each time, so that its peak is that of one job.
    let theirs =
        |function| sides.theirs()?.call(function, MODEL.as_ref(), json!({"tokens": TOKENS}));
    let contenders: [(_, &dyn Fn() -> Result<Value>); 4] = [
        ("transformers, 2 threads", &|| theirs("score")),
        ("ours, 2 ranks as processes", &|| ours("shm")),
        ("transformers, 2 threads, logits in pieces", &|| theirs("score_in_pieces")),
        ("ours, 2 ranks as threads", &|| ours("threads")),
    ];
    let mut reports = [const { Vec::new() }; 4];
    for _ in 0..rounds {
        for ((_, run), reports) in contenders.iter().zip(&mut reports) {
            let report = run()?;
            ensure!(report["tokens"] == TOKENS, "the text is too short: {report}");
            reports.push(report);
        }
    }

    let column = |reports: &[Value], field| -> Result<Vec<_>> {
        reports.iter().map(|report| number(report, field)).collect()
    };
    let versions = reports[0][0]["versions"].as_str().unwrap_or_default();
    println!("Scoring {TOKENS} tokens with {MODEL} in f32, beside {versions}\n");
    println!("| Side | Loss | Seconds | Speed (least to most) | Peak of a process, MiB |");
    println!("| --- | --- | --- | --- | --- |");
    let baseline = column(&reports[0], "seconds")?;
    for ((name, _), reports) in contenders.iter().zip(&reports) {
        let seconds = column(reports, "seconds")?;
        let [least, median, most] =
            spread(baseline.iter().zip(&seconds).map(|(base, own)| base / own).collect());
        println!(
            "| {name} | {:.6} | {:.1} | {median:.2}× ({least:.2} to {most:.2}) | {:.0} |",
            number(&reports[0], "loss")?,
            spread(seconds)[1],
            spread(column(reports, "peak_bytes")?)[2] / f64::from(1 << 20),
        );
    }
    Ok(())
}
