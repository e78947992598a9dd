//! The deadline of a wait, which runs only while the awaited ranks make no progress.
//!
//! A rank that works announces the time of its latest progress. A rank that waits takes the latest
//! time among the ranks that it waits for, and announces that as its own, so progress is seen along
//! a whole chain of waits. It never replaces that time by the present. So if ranks wait for each
//! other in a circle, the time only grows older, and the deadline passes.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use crate::{
    Group, Limits,
    group::{Transport, interrupt},
};

/// The time between the announcements of a rank that works.
fn interval(limits: &Limits) -> Duration {
    (limits.deadline / 8).min(Duration::from_secs(60))
}

/// How often a wait checks the announcements. Each rank in a chain of waits delays an announcement
/// by up to this long.
fn tick(limits: &Limits) -> Duration {
    (limits.deadline / 64).clamp(Duration::from_millis(1), Duration::from_millis(250))
}

/// The latest time of progress that a rank has announced.
pub(crate) struct Announced {
    epoch: Instant,
    /// Nanoseconds from the epoch, or 0 if it has announced none.
    latest: AtomicU64,
}

impl Announced {
    pub(crate) fn new() -> Self {
        Self { epoch: Instant::now(), latest: AtomicU64::new(0) }
    }

    fn latest(&self) -> Option<Instant> {
        let nanos = self.latest.load(Relaxed);
        (nanos > 0).then(|| self.epoch + Duration::from_nanos(nanos))
    }

    /// Moves on to `when`, if that is later by at least `step`. Returns whether it did.
    fn advance(&self, when: Instant, step: Duration) -> bool {
        let when = (when.saturating_duration_since(self.epoch).as_nanos() as u64).max(1);
        let is_due = |latest: u64| latest == 0 || when > latest + step.as_nanos() as u64;
        self.latest.fetch_update(Relaxed, Relaxed, |latest| is_due(latest).then_some(when)).is_ok()
    }
}

impl Group {
    /// Says that this rank's work is making progress, which holds off the
    /// [deadline](Limits::deadline) of the ranks that wait for it, directly or through others.
    ///
    /// It counts for all the rank's groups. Any thread may call it, and nearly every call only
    /// reads the clock.
    pub fn report_progress(&self) {
        let now = Instant::now();
        self.announce(now, interval(self.limits()));
        interrupt::poll(self, now);
    }

    fn announce(&self, when: Instant, step: Duration) {
        if self.transport().announced().advance(when, step) {
            self.transport().announce_progress(when);
        }
    }

    fn last_progress(&self, peer: usize) -> Option<Instant> {
        let endpoint = self.transport();
        if peer == endpoint.rank() {
            endpoint.announced().latest()
        } else {
            endpoint.last_progress(peer)
        }
    }
}

/// The clock of one wait, for a backend that waits for peers other than through a
/// [`Request`](crate::Request).
#[derive(Debug, Default)]
pub struct Deadline {
    /// How much of the deadline is used up.
    used: Duration,
    last_check: Option<Instant>,
}

impl Deadline {
    /// How long to sleep at most before asking again, or `None` if the deadline of `group` has
    /// passed. `awaited` gives the ranks that are still waited for, by their numbers in the job.
    pub fn next_sleep<I: IntoIterator<Item = usize>>(
        &mut self,
        group: &Group,
        awaited: impl FnOnce() -> I,
    ) -> Option<Duration> {
        let (limits, now) = (group.limits(), Instant::now());
        let (tick, interval) = (tick(limits), interval(limits));
        let gap = self.last_check.map(|last| now - last);
        if let Some(early) = gap.filter(|&gap| gap < tick) {
            return Some(tick - early);
        }
        self.last_check = Some(now);
        interrupt::poll(group, now);
        // A longer gap means that this process was itself stopped, which is not its peers' fault.
        self.used += gap.unwrap_or_default().min(4 * tick);
        let news = awaited().into_iter().filter_map(|peer| group.last_progress(peer));
        if let Some(latest) = news.max() {
            // Half the interval lets every announcement through, even if its age is a little off.
            group.announce(latest, interval / 2);
            // The rank may have worked on for an interval after it last said so.
            self.used = self.used.min(now.saturating_duration_since(latest + interval));
        }
        (self.used < limits.deadline).then_some(tick)
    }
}
