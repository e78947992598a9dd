//! A slow link: loopback under a token bucket, in a network namespace that ends with its command.

use std::process::{Command, Stdio};

use anyhow::Result;

use super::job::Report;
use crate::{bench::program, shell};

/// Its bytes per second, for both directions together.
pub(super) struct Link(pub(super) f64);

impl Link {
    pub(super) fn can_be_made() -> bool {
        let mut trial = Self(1e9).command("--version");
        trial.stdout(Stdio::null()).status().is_ok_and(|status| status.success())
    }

    /// Our program, with these arguments, behind the link.
    pub(super) fn command(&self, words: &str) -> Command {
        // Ordinary frames and a short burst, so that an idle link saves up next to nothing.
        let script = format!(
            "ip link set lo up mtu 9000 && tc qdisc add dev lo root tbf rate {:.0}bps burst 80kb \
             limit 16mb && exec \"$@\"",
            self.0
        );
        let mut command = shell::command("unshare", "--map-root-user --net sh -c");
        command.args([&script, "sh"]).arg(program()).args(words.split_whitespace());
        command
    }

    /// How long two ranks take to exchange so many bytes in all.
    pub(super) fn seconds(&self, bytes: f64) -> Result<f64> {
        let each = bytes as u64 / 8 * 4;
        let words = format!("bench-comm --json --ranks 2 --backend tcp --seconds 1 --bytes {each}");
        Report(Report::of(&mut self.command(&words))?.0[0].take()).number("seconds")
    }
}
