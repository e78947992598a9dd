//! A clock for timeouts that leaves out the time for which the process was stopped.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

/// A clock that all but stands still while the process is stopped, as by Ctrl-Z or a scheduler, so
/// that the stop is not held against peers that were stopped too.
///
/// It takes any long gap between two readings for a stop. So its owner must read it at least once
/// every [`step`](Self::step).
pub(crate) struct Clock {
    timeout: Duration,
    last_read: Cell<Instant>,
    elapsed: Cell<Duration>,
}

impl Clock {
    /// For waits of up to `timeout`.
    pub(crate) fn start(timeout: Duration) -> Self {
        Self { timeout, last_read: Cell::new(Instant::now()), elapsed: Cell::default() }
    }

    /// The longest that its owner may sleep.
    pub(crate) fn step(&self) -> Duration {
        self.timeout / 8
    }

    /// The time since it started.
    pub(crate) fn now(&self) -> Duration {
        // A stop still counts for a little, so that a starved process cannot wait for ever.
        self.advance(|gap| if gap > 2 * self.step() { self.step() / 2 } else { gap })
    }

    /// Counts the time that a blocking call took before it failed, which would otherwise be taken
    /// for a stop. At most half the timeout is counted.
    pub(crate) fn count_blocking(&self) {
        self.advance(|gap| gap.min(self.timeout / 2));
    }

    /// What is left of the timeout.
    pub(crate) fn left(&self) -> Duration {
        self.timeout.saturating_sub(self.now())
    }

    fn advance(&self, counted: impl FnOnce(Duration) -> Duration) -> Duration {
        let now = Instant::now();
        self.elapsed.set(self.elapsed.get() + counted(now - self.last_read.replace(now)));
        self.elapsed.get()
    }
}
