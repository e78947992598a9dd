//! Tools for testing code that communicates: a watchdog, and a transport that behaves as NCCL does.

mod unbuffered;

use std::{
    panic,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

pub use unbuffered::{DeviceMemory, unbuffered_groups};

const WATCHDOG: Duration = Duration::from_secs(120);

/// Runs `body` for every rank at once, each on its own thread, and returns the results in order.
///
/// # Panics
///
/// If a rank panics, or if two minutes pass with no rank finishing.
pub fn on_each_rank<C: Send + 'static, T: Send + 'static>(
    ranks: Vec<C>,
    body: impl Fn(C) -> T + Clone + Send + 'static,
) -> Vec<T> {
    let mut results: Vec<Option<T>> = ranks.iter().map(|_| None).collect();
    let (sender, finished) = mpsc::channel();
    for (rank, context) in ranks.into_iter().enumerate() {
        let (sender, body) = (sender.clone(), body.clone());
        thread::spawn(move || {
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| body(context)));
            // Nobody listens if another rank has already failed the test.
            drop(sender.send((rank, outcome)));
        });
    }
    drop(sender);
    loop {
        match finished.recv_timeout(WATCHDOG) {
            Ok((rank, Ok(result))) => results[rank] = Some(result),
            Ok((_, Err(payload))) => panic::resume_unwind(payload),
            Err(RecvTimeoutError::Disconnected) => return results.into_iter().flatten().collect(),
            Err(RecvTimeoutError::Timeout) => {
                let hung: Vec<_> = (0..results.len()).filter(|&r| results[r].is_none()).collect();
                panic!("ranks {hung:?} hang");
            }
        }
    }
}
