//! Waiting for sockets.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use mio::{Events, Interest, Poll, Token, Waker, event::Source};

const WAKER: Token = Token(0);

/// Whether one direction of a socket is worth trying. The reactor sets it, and it stays set until
/// an attempt would block, because events come only on a change.
#[derive(Default)]
pub(crate) struct Ready(AtomicBool);

impl Ready {
    pub(crate) fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Runs a non-blocking `operation`, or gives `None` if it would block.
    pub(crate) fn attempt<T>(
        &self,
        mut operation: impl FnMut() -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        while self.is_set() {
            match operation() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.0.store(false, Relaxed)
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome.map(Some),
            }
        }
        Ok(None)
    }
}

#[derive(Default)]
pub(crate) struct Readiness {
    pub(crate) read: Ready,
    pub(crate) write: Ready,
}

pub(crate) struct Reactor {
    poll: Poll,
    events: Events,
    sockets: HashMap<Token, Weak<Readiness>>,
    last_token: usize,
}

impl Reactor {
    pub(crate) fn new() -> io::Result<Self> {
        let (poll, events) = (Poll::new()?, Events::with_capacity(256));
        Ok(Self { poll, events, sockets: HashMap::new(), last_token: WAKER.0 })
    }

    pub(crate) fn waker(&self) -> io::Result<Waker> {
        Waker::new(self.poll.registry(), WAKER)
    }

    pub(crate) fn watch(&mut self, socket: &mut impl Source) -> io::Result<Arc<Readiness>> {
        self.sockets.retain(|_, readiness| readiness.strong_count() > 0);
        self.last_token += 1;
        let token = Token(self.last_token);
        self.poll.registry().register(socket, token, Interest::READABLE | Interest::WRITABLE)?;
        let readiness = Arc::default();
        self.sockets.insert(token, Arc::downgrade(&readiness));
        Ok(readiness)
    }

    /// Sleeps until a socket is ready, the waker is woken or `longest` has passed.
    pub(crate) fn wait(&mut self, longest: Duration) -> io::Result<()> {
        match self.poll.poll(&mut self.events, Some(longest)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(()),
            outcome => outcome?,
        }
        for event in &self.events {
            if let Some(readiness) = self.sockets.get(&event.token()).and_then(Weak::upgrade) {
                let broken = event.is_error() || event.is_read_closed() || event.is_write_closed();
                readiness.read.0.fetch_or(event.is_readable() || broken, Relaxed);
                readiness.write.0.fetch_or(event.is_writable() || broken, Relaxed);
            }
        }
        Ok(())
    }
}
