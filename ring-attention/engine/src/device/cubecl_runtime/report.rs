//! CubeCL's reports of a failure, as errors.

use std::fmt::Display;

use cubecl::server::ServerError;

use crate::error::Error;

/// A report is a chain of causes with backtraces, too long to reach the other ranks whole. The last
/// cause is the one that a user can act on.
pub fn failure(report: impl Display) -> Error {
    let report = report.to_string();
    tracing::debug!(report, "the GPU failed");
    let lines =
        report.rsplit("Caused by:").next().unwrap_or_default().trim().lines().map(str::trim);
    let ends = |line: &str| {
        ["Backtrace", "No backtrace", "Asked at", "0: "].iter().any(|start| line.starts_with(start))
    };
    Error::Device(lines.take_while(|line| !ends(line)).collect::<Vec<_>>().join(" "))
}

impl From<ServerError> for Error {
    fn from(error: ServerError) -> Self {
        failure(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_error_is_its_last_cause_on_one_line() {
        for report in [
            "no room",
            "first\nCaused by:\n  second\nCaused by:\n  no\n    room\nBacktrace:\nmain",
            "first\nCaused by:\n  no room\n   0: allocate\n      at memory.rs",
        ] {
            assert_eq!(failure(report).to_string(), "the GPU failed: no room");
        }
    }
}
