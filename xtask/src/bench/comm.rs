//! Our communication beside Open MPI's and Gloo's, on two ranks. mpirun starts all three, and pins
//! our ranks and its own to cores alike.

use std::{ffi::OsStr, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Flags, program, spread};
use crate::shell;

/// How long a turn times each case.
const SECONDS: f64 = 0.4;
const CASES: [(&str, usize, &str); 4] = [
    ("send-recv", 8, "8 B exchange"),
    ("send-recv", 64 << 10, "64 KiB exchange"),
    ("send-recv", 16 << 20, "16 MiB exchange"),
    ("all-reduce", 16 << 20, "16 MiB all-reduce"),
];
/// Our backend, and Open MPI's for the same transport.
const TRANSPORTS: [(&str, &str); 2] = [("shm", "vader"), ("tcp", "tcp")];

/// For each turn, the seconds of each case.
type Turns = Vec<Vec<f64>>;

pub(super) fn run(flags: &Flags) -> Result<()> {
    let (mpi, python) = (shell::target().join("mpi_bench"), flags.python()?);
    let mut compile = shell::command("mpicc", "-O2 -Wall -Werror xtask/peers/mpi_bench.c -o");
    shell::run(compile.arg(&mpi)).context("install Open MPI: openmpi-bin and libopenmpi-dev")?;
    let version = shell::output(&mut shell::command("mpirun", "--version"))?;

    let (mut ours, mut theirs, mut gloo): ([Turns; 2], [Turns; 2], Turns) = Default::default();
    for _ in 0..flags.rounds {
        for (index, (backend, layer)) in TRANSPORTS.into_iter().enumerate() {
            ours[index].push(time_ours(backend)?);
            theirs[index].push(time_peer(&mut mpirun(layer, &mpi))?);
        }
        // Gloo needs a second thread, and is ten times slower on small messages if it is pinned.
        let mut unpinned = mpirun("tcp", &python);
        unpinned.env("OMPI_MCA_hwloc_base_binding_policy", "none");
        gloo.push(time_peer(unpinned.arg("xtask/peers/gloo_bench.py"))?);
    }

    println!("Two ranks on one host, beside {}\n", version.lines().next().unwrap_or_default());
    println!(
        "| Transport | Call | Ours, µs | Open MPI, µs | Gloo, µs | Speed beside Open MPI (least to most) |"
    );
    println!("| --- | --- | --- | --- | --- | --- |");
    for (((backend, _), ours), theirs) in TRANSPORTS.into_iter().zip(&ours).zip(&theirs) {
        for (case, (.., name)) in CASES.into_iter().enumerate() {
            let micros = |turns: &Turns| {
                let micros = 1e6 * spread(turns.iter().map(|turn| turn[case]).collect())[1];
                format!("{micros:.*}", if micros < 100.0 { 2 } else { 0 })
            };
            let [least, ratio, most] =
                spread(theirs.iter().zip(ours).map(|(t, o)| t[case] / o[case]).collect());
            let gloo = if backend == "tcp" { micros(&gloo) } else { String::new() };
            let (ours, theirs) = (micros(ours), micros(theirs));
            println!(
                "| {backend} | {name} | {ours} | {theirs} | {gloo} | {ratio:.2}× ({least:.2} to {most:.2}) |"
            );
        }
    }
    Ok(())
}

fn mpirun(layer: &str, program: impl AsRef<OsStr>) -> Command {
    let words = format!(
        "--allow-run-as-root -n 2 --mca pml ob1 --mca btl self,{layer} --mca btl_tcp_if_include lo \
         --mca oob_tcp_if_include lo"
    );
    let mut command = shell::command("mpirun", &words);
    command.arg(program);
    command
}

fn time_ours(backend: &str) -> Result<Vec<f64>> {
    let mut times = Vec::new();
    for cases in CASES.chunk_by(|a, b| a.0 == b.0) {
        let sizes: Vec<_> = cases.iter().map(|(_, bytes, _)| bytes.to_string()).collect();
        let (op, sizes) = (cases[0].0, sizes.join(","));
        let words = format!(
            "bench-comm --json --backend {backend} --op {op} --bytes {sizes} --seconds {SECONDS}"
        );
        // The peers do not encrypt. `bench encryption` times what that costs.
        let mut command = mpirun("tcp", program());
        let output = shell::output(command.env("COMM_PLAINTEXT", "1").args(words.split(' ')))?;
        for row in serde_json::from_str::<Vec<Value>>(&output)? {
            times.push(row["seconds"].as_f64().context("no seconds")?);
        }
    }
    Ok(times)
}

fn time_peer(command: &mut Command) -> Result<Vec<f64>> {
    let cases = CASES.iter().flat_map(|(op, bytes, _)| [op.to_string(), bytes.to_string()]);
    let output = shell::output(command.arg(SECONDS.to_string()).args(cases))?;
    let times = output.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    ensure!(times.len() == CASES.len(), "{command:?} printed {output:?}");
    Ok(times)
}
