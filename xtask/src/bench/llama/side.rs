//! Running the example, and the script that does the same jobs with `transformers`.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::shell;

pub(super) struct Sides {
    example: PathBuf,
    python: PathBuf,
    pub(super) text: PathBuf,
}

impl Sides {
    pub(super) fn new(python: &Path, text: PathBuf) -> Self {
        let example = shell::target().join("release/examples/llama");
        Self { example, python: python.into(), text }
    }

    /// The example's report, with the `peak_bytes` of its largest process.
    pub(super) fn ours(&self, model: &Path, words: &str, output: Option<&Path>) -> Result<Value> {
        let mut command = shell::command(&self.example, words);
        command.arg(&self.text).arg("--json").arg("--model").arg(model).stdout(Stdio::piped());
        if let Some(output) = output {
            command.arg("--output").arg(output);
        }
        let (mut process, mut peak) = (command.spawn()?, 0);
        while process.try_wait()?.is_none() {
            peak = peak.max(peak_bytes(process.id()));
            thread::sleep(Duration::from_millis(20));
        }
        let output = process.wait_with_output()?;
        ensure!(output.status.success(), "{command:?} ended with {}", output.status);
        let mut report: Value = serde_json::from_slice(&output.stdout)?;
        report["peak_bytes"] = peak.into();
        Ok(report)
    }

    pub(super) fn theirs(&self) -> Result<Transformers> {
        let mut command = shell::command(&self.python, "xtask/peers/transformers_llama.py");
        command.arg(&self.text).stdin(Stdio::piped()).stdout(Stdio::piped());
        command.env("HF_HUB_DISABLE_PROGRESS_BARS", "1");
        let mut process = command.spawn().with_context(|| format!("cannot start {command:?}"))?;
        let answers = BufReader::new(process.stdout.take().context("no stdout")?);
        Ok(Transformers { process, answers })
    }
}

/// A Python process that sleeps until it is given a job.
pub(super) struct Transformers {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Transformers {
    /// The report of one of the script's functions, with the process's `peak_bytes` so far.
    pub(super) fn call(&mut self, function: &str, model: &Path, options: Value) -> Result<Value> {
        let job = json!([function, model, options]);
        writeln!(self.process.stdin.as_ref().context("no stdin")?, "{job}")?;
        let line = (&mut self.answers).lines().next().context("the Python process ended")??;
        let mut report: Value = serde_json::from_str(&line)?;
        report["peak_bytes"] = peak_bytes(self.process.id()).into();
        Ok(report)
    }
}

impl Drop for Transformers {
    fn drop(&mut self) {
        // This closes its stdin first, which ends it.
        self.process.wait().ok();
    }
}

/// The most memory that a process, or any one of its children, has had resident. Linux only.
fn peak_bytes(id: u32) -> u64 {
    let read = |name: &str| fs::read_to_string(format!("/proc/{id}/{name}")).unwrap_or_default();
    let (status, children) = (read("status"), read(&format!("task/{id}/children")));
    let own = status.split("VmHWM:").nth(1).and_then(|it| it.split_whitespace().next());
    let own = own.and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0) << 10;
    children.split_whitespace().flat_map(str::parse).map(peak_bytes).fold(own, u64::max)
}

pub(super) fn number(report: &Value, field: &str) -> Result<f64> {
    report[field].as_f64().with_context(|| format!("no {field} in {report}"))
}
