//! The other engines, in a Python process that sleeps until it is given a job.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Stdio},
};

use anyhow::{Context, Result};

use super::job::{Job, Report};
use crate::{bench::Flags, shell};

pub(super) const PYTORCH: &str = "PyTorch";

pub(super) struct Peer {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    pub(super) fn start(flags: &Flags) -> Result<Self> {
        let python = flags.python()?;
        let mut command = shell::command(&python, "xtask/peers/attention.py");
        command.args(&flags.ggml).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process =
            command.spawn().with_context(|| format!("cannot start {}", python.display()))?;
        let answers = BufReader::new(process.stdout.take().context("no stdout")?);
        Ok(Self { process, answers })
    }

    pub(super) fn run(&mut self, engine: &str, job: Job) -> Result<Report> {
        writeln!(self.process.stdin.as_ref().context("no stdin")?, "{}", job.request(engine))?;
        let line = (&mut self.answers).lines().next();
        Ok(Report(serde_json::from_str(&line.with_context(|| format!("{engine} failed"))??)?))
    }

    pub(super) fn pytorch(&mut self, job: Job) -> Result<f64> {
        self.run(PYTORCH, job)?.number("seconds")
    }

    pub(super) fn version(&mut self, engine: &str) -> Result<String> {
        self.run(engine, Job::new([1, 1], 64, 64))?.text("version")
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // This closes its input first, which ends it.
        let _ = self.process.wait();
    }
}
