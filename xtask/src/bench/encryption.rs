//! What encryption costs two ranks over TCP. Links on loopback are encrypted like any other.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Flags, program, spread};
use crate::shell;

/// Each with the arguments of our program.
const JOBS: [(&str, &str); 4] = [
    ("8 B exchange", "bench-comm --seconds 0.4 --bytes 8"),
    ("64 KiB exchange", "bench-comm --seconds 0.4 --bytes 64KiB"),
    ("16 MiB exchange", "bench-comm --seconds 0.4 --bytes 16MiB"),
    (
        "Causal attention, 16,384 tokens",
        "bench --causal --tokens 16384 --heads 2 --kv-heads 2 --head-dim 64 --repeat 3",
    ),
];

pub(super) fn run(flags: &Flags) -> Result<()> {
    for (encrypted, state) in [(true, "on"), (false, "off")] {
        let report = shell::output(&mut two_ranks("doctor", encrypted))?;
        ensure!(report.contains(&format!("encryption {state}")), "it is not {state}:\n{report}");
    }
    println!("Two ranks over TCP on one host, with a thread each\n");
    println!("| Job | Encrypted, µs | Plaintext, µs | Speed beside plaintext (least to most) |");
    println!("| --- | --- | --- | --- |");
    for (name, words) in JOBS {
        let (mut encrypted, mut plaintext) = (Vec::new(), Vec::new());
        for round in 0..flags.rounds {
            // The sides swap places, so that a drift in the machine's speed favours neither.
            for encrypts in [round % 2 == 0, round % 2 == 1] {
                let times = if encrypts { &mut encrypted } else { &mut plaintext };
                times.push(seconds(words, encrypts)?);
            }
        }
        let [least, ratio, most] =
            spread(plaintext.iter().zip(&encrypted).map(|(off, on)| off / on).collect());
        let [on, off] = [encrypted, plaintext].map(|times| 1e6 * spread(times)[1]);
        println!("| {name} | {on:.0} | {off:.0} | {ratio:.2}× ({least:.2} to {most:.2}) |");
    }
    Ok(())
}

fn two_ranks(words: &str, encrypted: bool) -> Command {
    let words = format!("{words} --ranks 2 --backend tcp --threads 1");
    let mut command = shell::command(program(), &words);
    command.env("COMM_PLAINTEXT", if encrypted { "0" } else { "1" });
    command
}

fn seconds(words: &str, encrypted: bool) -> Result<f64> {
    let report: Value =
        serde_json::from_str(&shell::output(two_ranks(words, encrypted).arg("--json"))?)?;
    // `bench-comm` gives a list of reports, and `bench` a single one.
    let seconds = report.get(0).unwrap_or(&report)["seconds"].as_f64();
    seconds.with_context(|| format!("no seconds in {report}"))
}
