//! The transport: host memory goes down to the side channel, and device memory to the worker.

use std::{task::Poll, time::Instant};

use comm_core::{
    CommError, CommResult, Group, Memory,
    transport::{Side, Stream, Transfer, Transport},
    wire::Header,
};

use crate::{on_demand::OnDemand, posting::Worker};

pub(crate) struct Nccl {
    /// This is declared first, and so dropped first: NCCL ends while the side channel still tells
    /// the peers that this rank lives.
    workers: Workers,
    side: Side,
}

enum Workers {
    Started(Worker),
    OnDemand(OnDemand),
}

impl Nccl {
    pub(crate) fn started(side: Side, worker: Worker) -> Self {
        Self { workers: Workers::Started(worker), side }
    }

    pub(crate) fn on_demand(side: Side, workers: OnDemand) -> Self {
        Self { workers: Workers::OnDemand(workers), side }
    }
}

/// The stream of `transfer`, if it is one of device memory.
fn device_stream(transfer: &Transfer) -> Option<Stream> {
    let (stream, memory) = match transfer {
        Transfer::Send(send) => (send.stream, send.message.memory()),
        Transfer::Recv(receive) => (receive.stream(), receive.landing()?.memory()),
    };
    memory.host().is_none().then_some(stream)
}

impl Transport for Nccl {
    fn name(&self) -> &'static str {
        match self.workers {
            Workers::Started(_) => "nccl",
            Workers::OnDemand(_) => self.side.transport().name(),
        }
    }

    fn rank(&self) -> usize {
        self.side.transport().rank()
    }

    fn world_size(&self) -> usize {
        self.side.transport().world_size()
    }

    fn post(&self, batch: Vec<Transfer>) {
        match (&self.workers, batch.iter().find_map(device_stream)) {
            (_, None) => self.side.transport().post(batch),
            (Workers::Started(worker), _) => worker.post(batch),
            (Workers::OnDemand(workers), Some(stream)) => match workers.worker(stream) {
                Some(worker) => worker.post(batch),
                None => self.abort(CommError::InvalidConfig(format!(
                    "rank {} posted device memory in a group that is not prepared to carry it",
                    self.rank()
                ))),
            },
        }
    }

    fn abort(&self, error: CommError) {
        self.side.transport().abort(error);
    }

    fn failure(&self) -> Option<CommError> {
        self.side.transport().failure()
    }

    fn progress(&self) -> bool {
        self.side.transport().progress()
    }

    fn rest(&self) {
        self.side.transport().rest();
    }

    fn send_now(&self, peer: usize, header: &Header, payload: &[u8]) -> bool {
        self.side.transport().send_now(peer, header, payload)
    }

    fn recv_now(&self, peer: usize, header: &Header, buffer: &mut [u8]) -> Poll<bool> {
        self.side.transport().recv_now(peer, header, buffer)
    }

    fn may_borrow(&self) -> bool {
        self.side.transport().may_borrow()
    }

    fn route(&self, peer: usize) -> &'static str {
        match self.workers {
            Workers::Started(_) => self.name(),
            Workers::OnDemand(_) => self.side.transport().route(peer),
        }
    }

    fn carries(&self, memory: &dyn Memory) -> bool {
        memory.host().is_some()
            || match &self.workers {
                Workers::Started(worker) => worker.carries(memory),
                Workers::OnDemand(workers) => workers.carries(memory),
            }
    }

    fn prepare_to_carry(&self, group: &Group, memory: &dyn Memory) -> CommResult<bool> {
        match &self.workers {
            Workers::Started(_) => Ok(self.carries(memory)),
            Workers::OnDemand(workers) => workers.prepare(group, &self.side, memory),
        }
    }

    fn host(&self, peer: usize) -> usize {
        self.side.transport().host(peer)
    }

    fn announce_progress(&self, when: Instant) {
        self.side.transport().announce_progress(when);
    }

    fn last_progress(&self, peer: usize) -> Option<Instant> {
        self.side.transport().last_progress(peer)
    }
}
