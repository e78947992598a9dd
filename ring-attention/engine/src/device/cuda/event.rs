//! Points in a stream, for which other streams and the host can wait.
#![allow(unsafe_code)]

use std::{
    ffi::c_uint,
    thread,
    time::{Duration, Instant},
};

use super::{
    card::Card,
    driver::{Handle, NOT_READY},
};
use crate::error::{Error, Result};

/// The longest that a device may take over the work in its queue.
const PATIENCE: Duration = Duration::from_secs(30 * 60);
/// A wait polls without sleeping for `SPIN`, and after that sleeps for `PAUSE` between polls.
const SPIN: Duration = Duration::from_millis(2);
const PAUSE: Duration = Duration::from_micros(50);

/// Until it is first recorded, it counts as reached.
pub(super) struct Event {
    card: &'static Card,
    handle: Handle,
}

impl Event {
    pub(super) fn new(card: &'static Card) -> Result<Self> {
        const DISABLE_TIMING: c_uint = 2;
        let mut handle = 0;
        // SAFETY: it writes one handle.
        card.call("make an event", |cu| unsafe { (cu.create_event)(&mut handle, DISABLE_TIMING) })?;
        Ok(Self { card, handle })
    }

    /// The end of the work that is now in `stream`.
    pub(super) fn after(card: &'static Card, stream: Handle) -> Result<Self> {
        let event = Self::new(card)?;
        event.record(stream).map(|()| event)
    }

    pub(super) fn record(&self, stream: Handle) -> Result<()> {
        // SAFETY: the event is alive, and so is every stream that a handle holds.
        self.card.call("record an event", |cu| unsafe { (cu.record_event)(self.handle, stream) })
    }

    /// Makes what joins `stream` from now on wait for it. The host does not wait.
    pub(super) fn hold_back(&self, stream: Handle) -> Result<()> {
        // SAFETY: as in `record`.
        self.card
            .call("order two streams", |cu| unsafe { (cu.wait_for_event)(stream, self.handle, 0) })
    }

    /// An error is that of any earlier work on the GPU.
    pub(super) fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match self.card.within(|cu| unsafe { (cu.query_event)(self.handle) })? {
            NOT_READY => Ok(false),
            status => self.card.driver.check("finish its work", status).map(|()| true),
        }
    }

    /// Waits for it, unless `check` fails first. It polls, because the driver's own waits cannot be
    /// interrupted.
    pub(super) fn wait(&self, check: impl Fn() -> Result<()>) -> Result<()> {
        let start = Instant::now();
        while !self.is_reached()? {
            check()?;
            match start.elapsed() {
                spent if spent < SPIN => thread::yield_now(),
                spent if spent < PATIENCE => thread::sleep(PAUSE),
                _ => {
                    let seconds = PATIENCE.as_secs();
                    return Err(Error::Device(format!("its work is not done after {seconds} s")));
                }
            }
        }
        Ok(())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is not used again, and the driver keeps it for streams that still wait for it.
        self.card.within(|cu| unsafe { (cu.destroy_event)(self.handle) }).ok();
    }
}
