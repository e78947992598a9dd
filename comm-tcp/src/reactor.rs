//! Waiting for sockets.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use comm_core::transport::Alarm;
use mio::{Events, Interest, Poll, Registry, Token, Waker, event::Source};

const WAKER: Token = Token(0);

/// Whether one direction of a socket is worth trying. The reactor sets it, and it stays set until
/// an attempt would block, because events come only on a change.
#[derive(Default)]
pub(crate) struct Ready(AtomicBool);

impl Ready {
    pub(crate) fn is_set(&self) -> bool {
        self.0.load(SeqCst)
    }

    pub(crate) fn set(&self) {
        self.0.store(true, SeqCst);
    }

    /// Runs a non-blocking `operation`, unless it is known that it would block.
    pub(crate) fn attempt<T>(&self, mut operation: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        // Cleared first, so that an event which comes during the attempt is not lost.
        while self.0.swap(false, SeqCst) {
            let outcome = operation();
            match outcome.as_ref().err().map(io::Error::kind) {
                Some(io::ErrorKind::WouldBlock) => return outcome,
                Some(io::ErrorKind::Interrupted) => self.set(),
                _ => {
                    self.set();
                    return outcome;
                }
            }
        }
        Err(io::ErrorKind::WouldBlock.into())
    }
}

#[derive(Default)]
pub(crate) struct Readiness {
    pub(crate) read: Ready,
    pub(crate) write: Ready,
}

/// Adds sockets to a reactor, also while that sleeps.
pub(crate) struct Registrar {
    registry: Registry,
    sockets: Mutex<Sockets>,
}

#[derive(Default)]
struct Sockets {
    last_token: usize,
    by_token: HashMap<Token, Weak<Readiness>>,
}

impl Registrar {
    pub(crate) fn watch(&self, socket: &mut impl Source) -> io::Result<Arc<Readiness>> {
        let Sockets { last_token: last, by_token: sockets } = &mut *lock(&self.sockets);
        if sockets.len() == sockets.capacity() {
            sockets.retain(|_, readiness| readiness.strong_count() > 0);
        }
        *last += 1;
        self.registry.register(socket, Token(*last), Interest::READABLE | Interest::WRITABLE)?;
        let readiness = Arc::default();
        sockets.insert(Token(*last), Arc::downgrade(&readiness));
        Ok(readiness)
    }
}

pub(crate) struct Reactor {
    poll: Mutex<(Poll, Events)>,
    waker: Waker,
    pub(crate) registrar: Arc<Registrar>,
}

impl Reactor {
    pub(crate) fn new() -> io::Result<Self> {
        let poll = Poll::new()?;
        let (waker, registry) = (Waker::new(poll.registry(), WAKER)?, poll.registry().try_clone()?);
        let registrar = Arc::new(Registrar { registry, sockets: Mutex::default() });
        Ok(Self { poll: Mutex::new((poll, Events::with_capacity(256))), waker, registrar })
    }
}

impl Alarm for Reactor {
    fn sleep(&self, longest: Duration) {
        let (poll, events) = &mut *lock(&self.poll);
        match poll.poll(events, Some(longest)) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return,
            Err(error) => {
                // The links then fall silent, which the timeouts report.
                tracing::error!(%error, "cannot wait for sockets");
                return thread::sleep(longest);
            }
        }
        let sockets = &lock(&self.registrar.sockets).by_token;
        for event in &*events {
            if let Some(readiness) = sockets.get(&event.token()).and_then(Weak::upgrade) {
                let broken = event.is_error() || event.is_read_closed() || event.is_write_closed();
                readiness.read.0.fetch_or(event.is_readable() || broken, SeqCst);
                readiness.write.0.fetch_or(event.is_writable() || broken, SeqCst);
            }
        }
    }

    fn ring(&self) {
        // If the wake-up fails, the thread finds the work when its sleep times out.
        self.waker.wake().ok();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
