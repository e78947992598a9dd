//! A Llama-family language model with its sequence split among ranks. `docs/llama.md` is its manual.
//!
//! `cargo run --release -p ring-attention --example llama -- score README.md --ranks 2`
//!
//! Start reading at `model.rs`, and then at `score.rs`, `server.rs` or `finetune.rs`.

mod client;
mod config;
mod finetune;
mod flags;
mod generate;
mod hub;
mod job;
mod model;
mod proxy;
mod ranks;
mod report;
mod rotary;
mod sampling;
mod save;
mod score;
mod server;
mod source;
#[cfg(test)]
mod tests;
mod text;
mod weights;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Parser;
use flags::{Command, Program};
use job::Job;
use ranks::Ranks;
use report::{BadInput, Report};

fn main() -> ExitCode {
    let program = Program::parse();
    let outcome = run(&program).and_then(|report| {
        let Some(Report { json, text }) = report else { return Ok(()) };
        let line = if program.json { json.to_string() } else { text };
        writeln!(io::stdout(), "{line}").context("cannot write to stdout")
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // A child's parent tells the user.
    if !ranks::is_child() {
        report::note(format!("error: {error:#}"));
    }
    if error.is::<BadInput>() { ExitCode::from(2) } else { ExitCode::FAILURE }
}

/// Runs the ranks of this process. Returns the report, if rank 0 is one of them.
fn run(program: &Program) -> Result<Option<Report>> {
    let ranks = Ranks::form(&program.ranks)?;
    let job =
        Job::load(program, ranks.has_first()).map_err(|error| BadInput(ranks.abort(error)))?;
    ranks.run(job, |ring, job| {
        job.agree(ring)?;
        match &program.command {
            Command::Score(_) => score::run(ring, &job),
            Command::Generate(flags) => generate::run(ring, &job, flags),
            Command::Finetune(flags) => finetune::run(ring, job, flags),
        }
    })
}
