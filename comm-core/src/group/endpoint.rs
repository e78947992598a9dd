//! A rank's transport as its groups share it, which any of them can close for all.

use std::{
    sync::{
        Arc, OnceLock, PoisonError, RwLock, TryLockError,
        atomic::{AtomicUsize, Ordering},
    },
    task::Poll,
    thread,
    time::{Duration, Instant},
};

use super::registry::{self, Key};
use crate::{
    CommError, CommResult, Group, Limits, Memory,
    group::{Transport, deadline::Announced},
    transfer::Transfer,
    wire::Header,
};

/// How long closing waits for other threads to return from the transport's methods.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Passes every call on to a transport until it is closed, and then acts as one that has failed.
pub(crate) struct Endpoint {
    /// Nobody blocks on this lock for writing. So a thread that holds it for reading can take it
    /// again, as a waker does, without a deadlock.
    transport: RwLock<Option<Box<dyn Transport>>>,
    closed: OnceLock<Closed>,
    /// How many [calls](Self::enter) are under way.
    calls: AtomicUsize,
    /// A rank has one endpoint for each layer of backends, such as shared memory over TCP. They all
    /// share this.
    announced: Arc<Announced>,
    key: Key,
    name: &'static str,
    rank: usize,
    world_size: usize,
    pub(super) limits: Limits,
}

/// The answers that are still needed after the transport has been dropped.
struct Closed {
    failure: Option<CommError>,
    hosts: Vec<usize>,
}

impl Endpoint {
    /// `below` is the endpoint that `transport` is built over, if any.
    pub(super) fn new(
        transport: impl Transport,
        limits: Limits,
        below: Option<&Self>,
    ) -> Arc<Self> {
        let endpoint = Arc::new(Self {
            closed: OnceLock::new(),
            calls: AtomicUsize::new(0),
            announced: below.map_or_else(|| Announced::new().into(), |b| b.announced.clone()),
            key: Key::new(below.map(|below| below.key)),
            name: transport.name(),
            rank: transport.rank(),
            world_size: transport.world_size(),
            limits,
            transport: RwLock::new(Some(Box::new(transport))),
        });
        registry::insert(endpoint.key, &endpoint);
        endpoint
    }

    pub(crate) fn announced(&self) -> &Announced {
        &self.announced
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.get().is_some()
    }

    /// Marks a call as under way until the guard is dropped.
    pub(crate) fn enter(&self) -> CallGuard<'_> {
        // Pairs with the update in `close`: either that sees this call, or this call sees it
        // closed.
        self.calls.fetch_add(1, Ordering::AcqRel);
        CallGuard { endpoint: self, was_panicking: thread::panicking() }
    }

    /// Ends the job if this thread is unwinding from a panic.
    pub(crate) fn abort_if_panicking(&self) {
        if thread::panicking() {
            self.abort(CommError::Aborted { peer: self.rank, reason: "it panicked".into() });
        }
    }

    /// Closes every endpoint of this rank, from the top down.
    pub(crate) fn close_all(&self) -> CommResult<()> {
        let layers = registry::layers_of(self.key);
        layers.iter().map(|layer| layer.close()).fold(Ok(()), Result::and)
    }

    /// Drops the transport, which leaves the job. Returns the job's failure, if it had one.
    pub(super) fn close(&self) -> CommResult<()> {
        self.abort_if_panicking();
        let hosts = (0..self.world_size).map(|peer| self.host(peer)).collect();
        if self.closed.set(Closed { failure: self.failure(), hosts }).is_err() {
            return self.outcome();
        }
        let mut outcome = self.outcome();
        if self.calls.fetch_add(0, Ordering::AcqRel) > 0 {
            // The call may have lent its slices to a peer, and only a failure of the job makes the
            // transport drop them.
            let reason = "it closed while one of its calls was under way".into();
            let error = CommError::Aborted { peer: self.rank, reason };
            self.with_even_if_closed(|transport| transport.abort(error.clone()));
            outcome = outcome.and(Err(error));
        }
        drop(self.take_transport());
        outcome
    }

    fn outcome(&self) -> CommResult<()> {
        self.closed.get().and_then(|closed| closed.failure.clone()).map_or(Ok(()), Err)
    }

    /// Gives `None` if the lock stays taken, as it does when a waker closes the rank from within
    /// the transport. The transport is then dropped later, with the endpoint.
    fn take_transport(&self) -> Option<Box<dyn Transport>> {
        let start = Instant::now();
        while start.elapsed() < CLOSE_TIMEOUT {
            match self.transport.try_write() {
                Ok(mut transport) => return transport.take(),
                Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner().take(),
                Err(TryLockError::WouldBlock) => thread::yield_now(),
            }
        }
        None
    }

    fn with<T>(&self, work: impl FnOnce(&dyn Transport) -> T) -> Option<T> {
        if self.is_closed() { None } else { self.with_even_if_closed(work) }
    }

    fn with_even_if_closed<T>(&self, work: impl FnOnce(&dyn Transport) -> T) -> Option<T> {
        self.transport.read().unwrap_or_else(PoisonError::into_inner).as_deref().map(work)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        registry::remove(self.key);
        self.abort_if_panicking();
    }
}

/// A call that is under way. A panic that unwinds through it ends the job, since the peers would
/// wait for the rest of the call even if the panic is caught and the rank lives on.
pub(crate) struct CallGuard<'a> {
    endpoint: &'a Endpoint,
    /// A destructor may make a whole call while its thread unwinds.
    was_panicking: bool,
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        if !self.was_panicking {
            self.endpoint.abort_if_panicking();
        }
        self.endpoint.calls.fetch_sub(1, Ordering::Release);
    }
}

impl Transport for Endpoint {
    fn name(&self) -> &'static str {
        self.name
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn post(&self, batch: Vec<Transfer>) {
        self.with(|transport| transport.post(batch));
    }

    fn abort(&self, error: CommError) {
        self.with(|transport| transport.abort(error));
    }

    fn failure(&self) -> Option<CommError> {
        let closed = || CommError::InvalidConfig(format!("rank {} has closed", self.rank));
        self.with(|transport| transport.failure())
            .unwrap_or_else(|| Some(self.outcome().err().unwrap_or_else(closed)))
    }

    fn progress(&self) -> bool {
        self.with(|transport| transport.progress()).unwrap_or(false)
    }

    fn rest(&self) {
        self.with(|transport| transport.rest());
    }

    fn send_now(&self, peer: usize, header: &Header, payload: &[u8]) -> bool {
        self.with(|transport| transport.send_now(peer, header, payload)).unwrap_or(false)
    }

    fn recv_now(&self, peer: usize, header: &Header, buffer: &mut [u8]) -> Poll<bool> {
        self.with(|transport| transport.recv_now(peer, header, buffer))
            .unwrap_or(Poll::Ready(false))
    }

    fn may_borrow(&self) -> bool {
        self.with(|transport| transport.may_borrow()).unwrap_or(true)
    }

    fn job(&self) -> u64 {
        self.with(|transport| transport.job()).unwrap_or(0)
    }

    fn reaches(&self, peer: usize) -> bool {
        self.with(|transport| transport.reaches(peer)).unwrap_or(true)
    }

    fn route(&self, peer: usize) -> &'static str {
        self.with(|transport| transport.route(peer)).unwrap_or(self.name)
    }

    fn carries(&self, memory: &dyn Memory) -> bool {
        self.with(|transport| transport.carries(memory)).unwrap_or_else(|| memory.host().is_some())
    }

    fn prepare_to_carry(&self, group: &Group, memory: &dyn Memory) -> CommResult<bool> {
        self.with(|transport| transport.prepare_to_carry(group, memory))
            .unwrap_or_else(|| group.check().map(|()| false))
    }

    fn host(&self, peer: usize) -> usize {
        let kept = || self.closed.get()?.hosts.get(peer).copied();
        self.with(|transport| transport.host(peer)).or_else(kept).unwrap_or(peer)
    }

    fn announce_progress(&self, when: Instant) {
        self.with(|transport| transport.announce_progress(when));
    }

    fn last_progress(&self, peer: usize) -> Option<Instant> {
        self.with(|transport| transport.last_progress(peer)).flatten()
    }
}
