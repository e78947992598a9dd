//! Results on stdout, diagnostics on stderr, and numbers in words.

use std::io::{self, Write};

use crate::failure::{Failure, Result};

/// Writes a result to stdout. A reader that has seen enough and gone is no failure.
pub(crate) fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::other(format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// Writes a diagnostic to stderr, if that is still there.
pub(crate) fn note(text: &str) {
    writeln!(io::stderr(), "{text}").ok();
}

/// A number of bytes, in words.
pub(crate) fn size(bytes: f64) -> String {
    match ((bytes.max(1.0).log2() / 10.0) as usize).min(4) {
        0 => format!("{bytes:.0} B"),
        power => format!(
            "{:.1} {}iB",
            bytes / 1024f64.powi(power as i32),
            ["K", "M", "G", "T"][power - 1]
        ),
    }
}
