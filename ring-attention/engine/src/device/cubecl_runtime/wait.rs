//! Waiting for a device.
//!
//! A wait in CUDA's driver cannot be interrupted. So another thread does the waiting, and is left
//! behind if the caller gives up.

use std::{
    cell::Cell,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use cubecl::future::block_on;
use cubecl_environment::stream::StreamId;

use crate::error::{Error, Result};

/// The longest that a device may take over the work in its queue.
const PATIENCE: Duration = Duration::from_secs(30 * 60);
/// How often the caller looks for another reason to stop.
const GLANCE: Duration = Duration::from_millis(100);

type Waiter = Sender<Box<dyn FnOnce() + Send>>;

thread_local! {
    /// One that is idle. Its thread ends when it is dropped.
    static WAITER: Cell<Option<Waiter>> = const { Cell::new(None) };
}

fn hire() -> Result<Waiter> {
    let (waiter, jobs): (Waiter, _) = mpsc::channel();
    let thread = thread::Builder::new().name("gpu-wait".into());
    thread.spawn(move || jobs.into_iter().for_each(|job| job())).map_err(|error| {
        Error::Exhausted(format!("cannot start a thread to wait for the GPU: {error}"))
    })?;
    Ok(waiter)
}

/// The result of some `work` on a device, unless `check` fails first.
pub fn wait<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
    check: impl Fn() -> Result<()>,
) -> Result<T> {
    wait_within(PATIENCE, work, check)
}

fn wait_within<T: Send + 'static>(
    patience: Duration,
    work: impl Future<Output = Result<T>> + Send + 'static,
    check: impl Fn() -> Result<()>,
) -> Result<T> {
    let waiter = WAITER.try_with(Cell::take).ok().flatten().map_or_else(hire, Ok)?;
    let (stream, start, (report, outcome)) = (StreamId::current(), Instant::now(), mpsc::channel());
    let job = move || drop(report.send(stream.executes(|| block_on(work))));
    // A job that is refused is dropped, which shows below.
    drop(waiter.send(Box::new(job)));
    while start.elapsed() < patience {
        match outcome.recv_timeout(GLANCE) {
            Ok(outcome) => {
                WAITER.try_with(|idle| idle.set(Some(waiter))).ok();
                return outcome;
            }
            Err(RecvTimeoutError::Timeout) => check()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::Device("its runtime panicked".into()));
            }
        }
    }
    Err(Error::Device(format!("its work is not done after {} s", patience.as_secs())))
}

#[cfg(test)]
mod tests {
    use comm_core::testing::on_each_rank;

    use super::*;

    /// Like CUDA's, it blocks the thread that polls it. It ends once the sender is dropped.
    fn stuck() -> (Sender<()>, impl Future<Output = Result<()>>) {
        let (release, released) = mpsc::channel();
        (release, async move { released.recv().or(Ok(())) })
    }

    #[test]
    fn a_gpu_that_hangs_or_panics_is_an_error_and_the_next_wait_works() {
        on_each_rank(vec![()], |()| {
            let (_first, work) = stuck();
            let error = wait_within(GLANCE, work, || Ok(())).unwrap_err();
            assert!(error.to_string().contains("not done after"), "{error}");

            let (_second, work) = stuck();
            let error = wait(work, || Err(Error::Device("a peer is lost".into()))).unwrap_err();
            assert!(error.to_string().contains("a peer is lost"), "{error}");

            let error = wait::<()>(async { panic!("on purpose") }, || Ok(())).unwrap_err();
            assert!(error.to_string().contains("panicked"), "{error}");

            let place = || async { Ok((thread::current().id(), StreamId::current())) };
            let [first, second] = [(); 2].map(|()| wait(place(), || Ok(())).unwrap());
            assert_eq!(second, (first.0, StreamId::current()));
        });
    }
}
