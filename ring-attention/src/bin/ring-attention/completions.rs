//! `ring-attention completions`.

use clap::{Args, Command};
use clap_complete::Shell;

use crate::{console, failure::Result};

#[derive(Args)]
pub(crate) struct Flags {
    /// The shell that the script is for
    shell: Shell,
}

pub(crate) fn print(flags: &Flags, mut program: Command) -> Result<()> {
    // Not straight to stdout, because `generate` panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(flags.shell, &mut program, "ring-attention", &mut script);
    console::print(String::from_utf8_lossy(&script).trim_end())
}
