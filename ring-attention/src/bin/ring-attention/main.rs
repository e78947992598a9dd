//! The `ring-attention` program.

mod array;
mod bench;
mod check;
mod comm;
mod command;
mod completions;
mod console;
mod device;
mod failure;
mod file;
mod flags;
mod job;
mod logging;
mod memory;
mod order;
mod peak;
mod plan;
mod problem;
mod progress;
mod ranks;
mod run;
mod table;
mod trace;

use std::process::ExitCode;

use clap::Parser;
use command::Program;

fn main() -> ExitCode {
    let command = Program::parse().command;
    logging::init(command.rank_flags().is_some_and(|flags| flags.trace.is_some()));
    let Err(failure) = command.run() else { return ExitCode::SUCCESS };
    if !failure.quiet {
        console::note(&format!("error: {failure}"));
    }
    failure.exit_code()
}
