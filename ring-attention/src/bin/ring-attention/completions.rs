use clap::{Args, CommandFactory};
use clap_complete::Shell;

use crate::{failure::Result, flags::Program};

#[derive(Args)]
pub(crate) struct Flags {
    /// The shell that the script is for
    shell: Shell,
}

pub(crate) fn print(flags: &Flags) -> Result<()> {
    // Not straight to stdout, because `generate` panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(flags.shell, &mut Program::command(), "ring-attention", &mut script);
    crate::print(String::from_utf8_lossy(&script).trim_end())
}
