//! Letting a thread's owner end a long call, as an interpreter must on Ctrl-C.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use crate::{Communicator, Group};

/// The least time between two polls, and before the first. Short calls never pay for one.
const PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
struct Interrupt {
    poll: fn() -> Option<String>,
    last_polled: Option<Instant>,
}

thread_local! {
    static INTERRUPT: Cell<Option<Interrupt>> = const { Cell::new(None) };
}

/// Runs `work`. While that waits for other ranks or [reports progress](Group::report_progress), this
/// thread calls `poll` a few times a second. If it gives a reason, the job is
/// [aborted](Communicator::abort) with it.
///
/// ```
/// use comm_core::{Batch, Communicator, Group, interruptible};
///
/// let never_sent = Group::solo().post(Batch::new().recv(0, 0));
/// let outcome = interruptible(|| Some("Ctrl-C".into()), || never_sent.wait());
/// assert_eq!(outcome.unwrap_err().to_string(), "rank 0 gave up: Ctrl-C");
/// ```
pub fn interruptible<T>(poll: fn() -> Option<String>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Interrupt>);
    impl Drop for Restore {
        fn drop(&mut self) {
            INTERRUPT.set(self.0);
        }
    }
    let _restore = Restore(INTERRUPT.replace(Some(Interrupt { poll, last_polled: None })));
    work()
}

/// Polls this thread's interrupt, if it has one and that is due.
pub(super) fn poll(group: &Group, now: Instant) {
    // It is taken out meanwhile, so that a poll which itself communicates is not polled again.
    let Some(mut interrupt) = INTERRUPT.take() else { return };
    if now - *interrupt.last_polled.get_or_insert(now) >= PAUSE {
        interrupt.last_polled = Some(now);
        if let Some(reason) = (interrupt.poll)() {
            group.abort(&reason);
        }
    }
    INTERRUPT.set(Some(interrupt));
}
