use std::{sync::Arc, task::Poll, time::Instant};

use super::{Endpoint, Transport};
use crate::{CommError, Memory, transfer::Transfer, wire::Header};

/// Sends each transfer through the near transport if that reaches its peer, and else through the
/// far one. The far one reaches every rank, and keeps the job's failure.
pub(crate) struct Router {
    /// This is declared first, and so dropped first, while the far transport still tells the peers
    /// that this rank lives.
    pub(crate) near: Box<dyn Transport>,
    pub(crate) far: Arc<Endpoint>,
    pub(crate) mixed: &'static str,
}

impl Router {
    fn far(&self) -> &Endpoint {
        &self.far
    }

    fn to(&self, peer: usize) -> &dyn Transport {
        if self.near.reaches(peer) { &*self.near } else { self.far() }
    }
}

impl Transport for Router {
    fn name(&self) -> &'static str {
        self.mixed
    }

    fn rank(&self) -> usize {
        self.far().rank()
    }

    fn world_size(&self) -> usize {
        self.far().world_size()
    }

    fn post(&self, batch: Vec<Transfer>) {
        let is_near = |transfer: &Transfer| self.near.reaches(transfer.peer());
        if batch.iter().all(is_near) {
            return self.near.post(batch);
        }
        let (near, far): (Vec<_>, _) = batch.into_iter().partition(is_near);
        self.far().post(far);
        if !near.is_empty() {
            self.near.post(near);
        }
    }

    fn abort(&self, error: CommError) {
        self.far().abort(error.clone());
        self.near.abort(error);
    }

    fn failure(&self) -> Option<CommError> {
        self.far().failure()
    }

    fn progress(&self) -> bool {
        self.near.progress() | self.far().progress()
    }

    fn rest(&self) {
        self.near.rest();
        self.far().rest();
    }

    fn send_now(&self, peer: usize, header: &Header, payload: &[u8]) -> bool {
        self.to(peer).send_now(peer, header, payload)
    }

    fn recv_now(&self, peer: usize, header: &Header, buffer: &mut [u8]) -> Poll<bool> {
        self.to(peer).recv_now(peer, header, buffer)
    }

    fn may_borrow(&self) -> bool {
        self.near.may_borrow() && self.far().may_borrow()
    }

    fn carries(&self, memory: &dyn Memory) -> bool {
        self.near.carries(memory) && self.far().carries(memory)
    }

    fn route(&self, peer: usize) -> &'static str {
        self.to(peer).route(peer)
    }

    fn host(&self, peer: usize) -> usize {
        self.far().host(self.near.host(peer))
    }

    fn announce_progress(&self, when: Instant) {
        self.far().announce_progress(when);
    }

    fn last_progress(&self, peer: usize) -> Option<Instant> {
        self.far().last_progress(peer)
    }
}
