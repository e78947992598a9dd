//! The `ring-attention` program.

mod array;
mod bench;
mod check;
mod comm;
mod completions;
mod failure;
mod file;
mod flags;
mod job;
mod memory;
mod plan;
mod problem;
mod progress;
mod ranks;
mod run;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;
use failure::{Failure, Result};
use flags::{Command, Program};

fn main() -> ExitCode {
    let program = Program::parse();
    let log = tracing_subscriber::fmt().with_writer(io::stderr).without_time();
    log.with_max_level(tracing::Level::WARN).init();

    let outcome = match program.command {
        Command::Run(flags) => run::run(&flags),
        Command::Bench(flags) => bench::bench(&flags),
        Command::Plan(flags) => plan::plan(&flags),
        Command::Comm(command) => command.run(),
        Command::Completions(flags) => completions::print(&flags),
    };
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

/// Writes a result to stdout. A reader that has seen enough and gone is no failure.
fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::other(format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// Writes a diagnostic to stderr, if that is still there.
fn note(text: &str) {
    writeln!(io::stderr(), "{text}").ok();
}
