//! Coverage-guided fuzzing with libFuzzer, on the stable compiler.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::shell::{self, cargo};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// How long to fuzz each target
    #[arg(long, default_value = "60", value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) seconds: u32,
}

const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares -Cdebug-assertions -Coverflow-checks";

/// Returns the folder of the targets.
pub(crate) fn build() -> Result<PathBuf> {
    // With a target named, build scripts and macros are not instrumented.
    let version = shell::output(&mut cargo("-vV"))?;
    let host = version.lines().find_map(|line| line.strip_prefix("host: ")).context("no host")?;
    let folder = shell::target().join("fuzz");
    let mut build =
        cargo(&format!("build --locked --release -p fuzz --features libfuzzer --target {host}"));
    shell::run(build.arg("--target-dir").arg(&folder).env("RUSTFLAGS", COVERAGE))?;
    Ok(folder.join(host).join("release"))
}

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let (programs, folder) = (build()?, shell::target().join("fuzz"));
    for (target, seed) in [("wire", frames()), ("handshake", greeting()), ("records", records())] {
        let corpus = folder.join("corpus").join(target);
        fs::create_dir_all(&corpus)?;
        fs::write(corpus.join("seed"), seed)?;
        // bincode may reserve up to its limit, of 32 MiB.
        let words = format!(
            "-max_total_time={} -timeout=10 -malloc_limit_mb=40 -verbosity=0 -print_final_stats=1",
            flags.seconds
        );
        let mut fuzzer = shell::command(programs.join(target), &words);
        shell::run(fuzzer.arg(corpus).current_dir(&folder))?;
    }
    Ok(())
}

/// Two bytes that steer the target, then a frame of each kind.
fn frames() -> Vec<u8> {
    let frame = |(kind, bytes, follows): (u8, u64, usize)| {
        let words = [0, 0, bytes, 1, bytes].map(u64::to_le_bytes).concat();
        [b"COMM\x02\x00", &[kind, 0][..], &words, &vec![0; follows]].concat()
    };
    let kinds = [(0, 2, 2), (1, 8, 8), (2, 8, 0), (4, 8, 8), (3, 8, 0), (5, 0, 0), (6, 0, 0)];
    [vec![40, 0b1010], kinds.map(frame).concat()].concat()
}

/// A byte that steers the target, then a greeting and a verdict with no proof in them.
fn greeting() -> Vec<u8> {
    [&[40][..], b"COMM\x02\x00", &[0, 1], &[9; 50], &[0; 16]].concat()
}

/// A byte that steers the target, then a record, a bare message and bytes that are not sealed.
fn records() -> Vec<u8> {
    [&[40][..], &[0, 3, 7, 7, 7], &[1, 2, 0, 0], &[2, 16], &[9; 16]].concat()
}
