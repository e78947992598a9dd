//! The smallest useful backend: threads, with one lock around everybody's inbox.
//!
//! It implements the six required methods of [`Transport`], and gets requests, collectives,
//! subgroups and deadlines from `comm-core`. Its test file runs the conformance suite.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use comm_core::{
    CommError, CommResult, Group, Limits,
    transport::{Inbox, Transfer, Transport},
};

/// The groups of a new job, in rank order.
pub fn post_office(ranks: usize, limits: Limits) -> Vec<Group> {
    let inboxes = (0..ranks).map(|rank| Inbox::new(rank, &limits)).collect();
    let office = Arc::new(Mutex::new(Office { inboxes, failure: None }));
    (0..ranks)
        .map(|rank| Group::new(Counter { rank, ranks, office: office.clone() }, limits))
        .collect()
}

struct Office {
    inboxes: Vec<Inbox>,
    failure: Option<CommError>,
}

impl Office {
    /// Does `work` unless the job has failed. A failure is recorded before the transfers are dropped.
    fn attempt(&mut self, work: impl FnOnce(&mut [Inbox]) -> CommResult<()>) {
        if self.failure.is_none() {
            self.failure = work(&mut self.inboxes).err();
        }
        if self.failure.is_some() {
            self.inboxes.iter_mut().for_each(Inbox::clear);
        }
    }
}

struct Counter {
    rank: usize,
    ranks: usize,
    office: Arc<Mutex<Office>>,
}

impl Counter {
    fn office(&self) -> MutexGuard<'_, Office> {
        self.office.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn attempt(&self, work: impl FnOnce(&mut [Inbox]) -> CommResult<()>) {
        // A request's waker may post in its turn, so it must not run while the lock is held.
        comm_core::transport::defer_wakes(|| self.office().attempt(work));
    }
}

impl Transport for Counter {
    fn name(&self) -> &'static str {
        "post office"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.ranks
    }

    fn post(&self, batch: Vec<Transfer>) {
        for transfer in batch {
            let owner = if let Transfer::Send(send) = &transfer { send.peer } else { self.rank };
            self.attempt(|inboxes| inboxes[owner].post(self.rank, transfer));
        }
    }

    fn abort(&self, error: CommError) {
        self.attempt(|_| Err(error));
    }

    fn failure(&self) -> Option<CommError> {
        self.office().failure.clone()
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.attempt(|inboxes| inboxes.iter_mut().try_for_each(|inbox| inbox.left(self.rank)));
    }
}
