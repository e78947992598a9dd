//! The caller's handle on the engine.

use std::{
    sync::{Arc, OnceLock, mpsc},
    time::Instant,
};

use comm_core::{
    CommError, CommResult, Limits,
    transport::{Engine, Pump, Transfer, Transport},
};

use crate::{
    address::cannot_listen,
    engine::{Announcements, Links},
    rendezvous::Formed,
};

pub(crate) struct Tcp {
    rank: usize,
    job: u64,
    hosts: Vec<usize>,
    pump: Pump<Links>,
    failure: Arc<OnceLock<CommError>>,
    progress: Announcements,
}

impl Tcp {
    /// Starts the engine, and returns once this rank's liveness links are open. From then on, other
    /// ranks would notice its death.
    pub(crate) fn start(formed: Formed, limits: Limits) -> CommResult<Self> {
        let Formed { config, roster, reactor, acceptor } = formed;
        let (rank, job, hosts) = (config.rank, roster.job, roster.hosts.clone());
        let (address, failure) = (roster.addresses[rank], Arc::<OnceLock<_>>::default());
        let (linked, until_linked) = mpsc::channel();
        let links = Links::new(&config, roster, acceptor, limits, failure.clone(), linked);
        let progress = links.progress.clone();
        let pump =
            Pump::start("tcp", rank, links, reactor).map_err(|e| cannot_listen(address, e))?;
        let transport = Self { rank, job, hosts, pump, failure, progress };

        // The engine answers or fails within the timeout.
        match (until_linked.recv(), transport.failure()) {
            (Err(_), Some(error)) => Err(error),
            _ => Ok(transport),
        }
    }
}

impl Transport for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.hosts.len()
    }

    fn post(&self, batch: Vec<Transfer>) {
        self.pump.post(batch);
    }

    fn abort(&self, error: CommError) {
        if self.failure.get().is_none() {
            self.pump.with(|links| links.fail(error));
        }
    }

    fn failure(&self) -> Option<CommError> {
        self.failure.get().cloned()
    }

    fn progress(&self) -> bool {
        self.pump.progress()
    }

    fn rest(&self) {
        self.pump.rest();
    }

    fn may_borrow(&self) -> bool {
        true
    }

    fn job(&self) -> u64 {
        self.job
    }

    fn host(&self, peer: usize) -> usize {
        self.hosts.get(peer).copied().unwrap_or(peer)
    }

    fn announce_progress(&self, when: Instant) {
        self.pump.with(|links| links.announce_progress(when));
    }

    fn last_progress(&self, peer: usize) -> Option<Instant> {
        self.progress.of(peer).map(|announcement| announcement.when)
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        // The pump then waits for the engine, which ends within the timeout.
        self.pump.with(Links::leave);
    }
}
