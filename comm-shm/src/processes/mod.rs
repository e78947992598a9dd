//! The transport between the processes of one host. The side channel tells it of lost ranks.

mod costs;
mod engine;
mod huge_pages;
mod link;
#[cfg(test)]
mod model;
mod presence;
mod queue;
mod remote;
mod segment;
mod setup;
mod single_copy;

use std::{sync::Arc, task::Poll, time::Duration};

use comm_core::{
    CommError, CommResult, Communicator, Group,
    transport::{Alarm, Engine, Pump, Transfer, Transport},
    wire::Header,
};
use engine::Links;
use huge_pages::HugePages;
use presence::Presence;
use queue::Bell;
use segment::Segment;
use setup::Setup;

/// A group of the ranks of `side`, in which those of one host talk through shared memory.
pub(crate) fn connect(side: &Group) -> CommResult<Group> {
    let Setup { hosts: lowest, segment } = setup::share_memory(side)?;
    let (members, segment) = (side.members(), Arc::new(segment));
    let rank = members[side.rank()];
    let mut hosts: Vec<_> = (0..=members.iter().copied().fold(rank, usize::max)).collect();
    members.iter().zip(lowest).for_each(|(&member, lowest)| hosts[member] = members[lowest]);
    let ranks: Vec<_> = (0..hosts.len()).filter(|&peer| hosts[peer] == hosts[rank]).collect();

    let own = ranks.partition_point(|&peer| peer < rank);
    let _presence = Presence::start(segment.clone(), own);
    let links = Links::new(side.clone(), segment.clone(), ranks, own);
    let pump = Pump::start("shm", rank, links, Doorbell { segment, own }).map_err(|error| {
        side.fail(CommError::Aborted { peer: rank, reason: format!("it has no thread: {error}") })
    })?;
    let mixed = if side.backend() == "tcp" { "shm+tcp" } else { "shm+other" };
    let huge_pages = HugePages::new();
    let near = Processes { pump, side: side.clone(), rank, hosts, huge_pages, _presence };
    Ok(side.reroute(near, mixed))
}

struct Doorbell {
    segment: Arc<Segment>,
    own: usize,
}

impl Alarm for Doorbell {
    fn set(&self) {
        self.segment.bell(self.own).set();
    }

    fn sleep(&self, longest: Duration) {
        self.segment.bell(self.own).sleep(longest);
    }

    fn ring(&self) {
        self.segment.bell(self.own).ring();
    }
}

struct Processes {
    pump: Pump<Links>,
    side: Group,
    rank: usize,
    /// For each rank of the job, a rank that stands for its host.
    hosts: Vec<usize>,
    huge_pages: Option<HugePages>,
    _presence: Presence,
}

impl Transport for Processes {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.hosts.len()
    }

    fn post(&self, batch: Vec<Transfer>) {
        if let Some(huge_pages) = &self.huge_pages {
            batch.iter().for_each(|transfer| huge_pages.note(transfer));
        }
        self.pump.post(batch);
    }

    fn abort(&self, error: CommError) {
        self.pump.with(|links| links.fail(error));
    }

    fn failure(&self) -> Option<CommError> {
        self.side.check().err()
    }

    fn progress(&self) -> bool {
        self.pump.progress()
    }

    fn rest(&self) {
        self.pump.rest();
    }

    fn send_now(&self, peer: usize, header: &Header, payload: &[u8]) -> bool {
        let send = |links: &mut Links| links.with_peer(peer, |link| link.send_now(header, payload));
        self.pump.help(send).flatten().unwrap_or(false)
    }

    fn recv_now(&self, peer: usize, header: &Header, buffer: &mut [u8]) -> Poll<bool> {
        let receive =
            |links: &mut Links| links.with_peer(peer, |link| link.recv_now(header, buffer));
        self.pump.help(receive).flatten().unwrap_or(Poll::Ready(false))
    }

    fn may_borrow(&self) -> bool {
        true
    }

    fn reaches(&self, peer: usize) -> bool {
        self.host(peer) == self.host(self.rank)
    }

    fn host(&self, peer: usize) -> usize {
        self.hosts.get(peer).copied().unwrap_or(peer)
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.pump.with(Links::leave);
    }
}
