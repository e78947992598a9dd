//! The caller's handle on the engine's thread.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
    thread::{self, JoinHandle},
};

use comm_core::{
    CommError, CommResult, Limits,
    transport::{Transfer, Transport},
};
use crossbeam_channel::Sender;
use mio::Waker;

use crate::{
    address::cannot_listen,
    engine::{Command, Engine},
    rendezvous::Formed,
};

pub(crate) struct Tcp {
    rank: usize,
    hosts: Vec<IpAddr>,
    commands: Sender<Command>,
    waker: Waker,
    failure: Arc<OnceLock<CommError>>,
    thread: Option<JoinHandle<()>>,
}

impl Tcp {
    /// Starts the engine, and returns once this rank's death would be noticed.
    pub(crate) fn start(formed: Formed, limits: Limits) -> CommResult<Self> {
        let rank = formed.seat.rank;
        let hosts = formed.roster.addresses.iter().map(SocketAddr::ip).collect();
        let address = formed.roster.addresses[rank];
        let waker = formed.reactor.waker().map_err(|error| cannot_listen(address, error))?;

        let (commands, inbox) = crossbeam_channel::unbounded();
        let (linked, until_linked) = crossbeam_channel::bounded(1);
        let failure = Arc::<OnceLock<_>>::default();
        let engine = Engine::new(formed, limits, inbox, failure.clone(), linked);
        let thread = thread::Builder::new().name(format!("comm-tcp-{rank}")).spawn(|| engine.run());
        let thread = Some(thread.map_err(|error| cannot_listen(address, error))?);
        let transport = Self { rank, hosts, commands, waker, failure, thread };

        // The engine answers or fails within the timeout.
        match (until_linked.recv(), transport.failure()) {
            (Err(_), Some(error)) => Err(error),
            _ => Ok(transport),
        }
    }

    fn command(&self, command: Command) {
        // If the engine is gone it has recorded why, and the dropped transfers wake their requests.
        self.commands.send(command).ok();
        // Without the wake-up, the engine's next tick finds the command.
        self.waker.wake().ok();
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
        self.command(Command::Post(batch));
    }

    fn abort(&self, error: CommError) {
        if self.failure.set(error.clone()).is_ok() {
            self.command(Command::Abort(error));
        }
    }

    fn failure(&self) -> Option<CommError> {
        self.failure.get().cloned()
    }

    fn host(&self, peer: usize) -> usize {
        let own = self.hosts[peer];
        let beside = |ip: &IpAddr| *ip == own || ip.is_loopback() && own.is_loopback();
        self.hosts.iter().position(beside).unwrap_or(peer)
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        self.command(Command::Leave);
        // A waker that the engine calls may own the last request, and so drop this on its thread.
        let thread = self.thread.take_if(|thread| thread.thread().id() != thread::current().id());
        // The engine ends within the timeout, and has nobody left to report to.
        thread.map(JoinHandle::join);
    }
}
