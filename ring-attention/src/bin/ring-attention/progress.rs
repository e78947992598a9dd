//! A progress bar for work that lasts.

use std::{
    io::{self, IsTerminal},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use ring_attention_engine::{Rank, comm_core::Communicator};

/// Does `work`, which computes so many `pairs` on this rank. If it lasts over a second, rank 0 shows a bar
/// on a terminal.
pub(crate) fn show<T>(
    engine: &Rank,
    pairs: impl FnOnce() -> u64 + Send,
    work: impl FnOnce() -> T,
) -> T {
    if engine.rank() != 0 || !io::stderr().is_terminal() {
        return work();
    }
    let (working, until_done) = mpsc::channel::<()>();
    let draw = move || {
        let busy_after = |wait| until_done.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
        if !busy_after(Duration::from_secs(1)) {
            return;
        }
        let style = ProgressStyle::with_template("{spinner} {wide_bar} {percent:>3}%, {eta} left");
        let bar =
            ProgressBar::new(pairs()).with_style(style.unwrap_or(ProgressStyle::default_bar()));
        bar.set_position(engine.stats().pairs);
        bar.reset_eta();
        while busy_after(Duration::from_millis(100)) {
            bar.set_position(engine.stats().pairs);
        }
        bar.finish_and_clear();
    };
    thread::scope(|scope| {
        // Without a thread for it there is no bar, and the work goes on.
        thread::Builder::new().spawn_scoped(scope, draw).ok();
        let outcome = work();
        drop(working);
        outcome
    })
}
