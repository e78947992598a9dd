//! Waiting for a device.

use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use cubecl::server::ServerError;

use crate::{Error, Result};

/// The longest that a device may take over the work in its queue.
const PATIENCE: Duration = Duration::from_secs(30 * 60);
/// How often the waiter looks for another reason to stop.
const GLANCE: Duration = Duration::from_millis(100);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The result of some `work` on a device, unless `check` fails first.
pub(crate) fn wait<T>(
    work: impl Future<Output = Result<T, ServerError>>,
    check: impl Fn() -> Result<()>,
) -> Result<T> {
    let (waker, start) = (Waker::from(Arc::new(Unpark(thread::current()))), Instant::now());
    let mut work = pin!(work);
    while start.elapsed() < PATIENCE {
        if let Poll::Ready(outcome) = work.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(outcome?);
        }
        check()?;
        thread::park_timeout(GLANCE);
    }
    Err(Error::Device(format!("its work is not done after {} s", PATIENCE.as_secs())))
}
