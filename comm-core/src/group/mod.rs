//! Groups of ranks: who is in one, how one gives rise to another, and how it posts and waits for
//! transfers.

pub(crate) mod agreement;
mod borrowing;
mod communicator;
mod deadline;
mod endpoint;
mod exit;
mod interrupt;
mod posting;
mod registry;
mod request;
mod router;
mod solo;
mod transport;

use std::{
    collections::HashMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

pub use communicator::Communicator;
pub use deadline::Deadline;
use endpoint::Endpoint;
pub use interrupt::interruptible;
pub use request::Request;
use router::Router;
use solo::Solo;
pub use transport::Transport;

use crate::{
    CommError, CommResult, Limits, Statistics,
    statistics::{Counters, Log},
    transfer::Stream,
};

/// A set of ranks with a stream of messages of its own, over some transport.
///
/// Clones are the same group. The rank leaves the job when its last group and request are dropped,
/// when it [closes](Communicator::close), or when its process exits normally. Errors name ranks by
/// their numbers in the whole job, which a subgroup's [`members`](Self::members) gives.
#[derive(Clone)]
pub struct Group {
    shared: Arc<Shared>,
    /// Whether this is the handle that barriers and collectives use, on a stream of their own.
    collective: bool,
}

struct Shared {
    endpoint: Arc<Endpoint>,
    /// Each rank's number in the job.
    members: Arc<[usize]>,
    rank: usize,
    backend: &'static str,
    point_to_point: CountedStream,
    collectives: CountedStream,
    log: Log,
    duplicates: AtomicU64,
}

/// One of a group's two streams, and the traffic on it.
struct CountedStream {
    stream: Stream,
    counters: Counters,
}

impl CountedStream {
    fn new(stream: Stream) -> Self {
        Self { stream, counters: Counters::default() }
    }
}

/// The ranks at the same distance after and before this one, round the ring.
#[derive(Clone, Copy)]
pub(crate) struct Neighbours {
    pub(crate) next: usize,
    pub(crate) previous: usize,
}

impl Group {
    /// The group of all the ranks of `transport`.
    pub fn new(transport: impl Transport, limits: Limits) -> Self {
        let (members, stream) = ((0..transport.world_size()).collect(), Stream(transport.job()));
        Self::of(Endpoint::new(transport, limits, None), members, stream)
    }

    fn of(endpoint: Arc<Endpoint>, members: Arc<[usize]>, stream: Stream) -> Self {
        let transport = &*endpoint;
        let own = transport.rank();
        let mut routes = members.iter().filter(|&&peer| peer != own).map(|&p| transport.route(p));
        let backend = routes.next().filter(|&first| routes.all(|route| route == first));
        let shared = Shared {
            rank: members.iter().position(|&member| member == own).unwrap_or(0),
            backend: backend.unwrap_or(if members.len() > 1 {
                transport.name()
            } else {
                transport.route(own)
            }),
            endpoint,
            members,
            point_to_point: CountedStream::new(stream),
            collectives: CountedStream::new(stream.child(0)),
            log: Log::default(),
            duplicates: AtomicU64::new(0),
        };
        Self { shared: Arc::new(shared), collective: false }
    }

    /// A group of one rank, which needs no backend.
    pub fn solo() -> Self {
        let limits = Limits::default();
        Self::new(Solo::new(&limits), limits)
    }

    /// A new group of the same ranks, whose messages never mix with this one's. It sends nothing:
    /// the nth duplicate on one rank pairs with the nth on the others.
    #[must_use]
    pub fn duplicate(&self) -> Self {
        Self::of(self.shared.endpoint.clone(), self.shared.members.clone(), self.next_stream())
    }

    /// For a backend that starts over another: a [duplicate](Self::duplicate) in which `near`
    /// carries the messages for the ranks that it [reaches](Transport::reaches), and this group's
    /// transport the rest. `near` numbers ranks as the job does, and must [`fail`](Self::fail) this
    /// group when it fails. `mixed` is the [backend](Self::backend) of groups that use both.
    #[must_use]
    pub fn reroute(&self, near: impl Transport, mixed: &'static str) -> Self {
        let router = Router { near: Box::new(near), far: self.shared.endpoint.clone(), mixed };
        self.layered(router)
    }

    pub(crate) fn layered(&self, transport: impl Transport) -> Self {
        let endpoint = Endpoint::new(transport, *self.limits(), Some(self.transport()));
        Self::of(endpoint, self.shared.members.clone(), self.next_stream())
    }

    fn next_stream(&self) -> Stream {
        self.shared.point_to_point.stream.child(self.shared.duplicates.fetch_add(1, Relaxed) + 1)
    }

    /// The subgroup of these `ranks`. Its stream is derived from the number of the `call` and the
    /// `colour`, which all its ranks have alike.
    #[cfg(feature = "collectives")]
    pub(crate) fn subgroup(&self, ranks: &[usize], call: u64, colour: u64) -> Self {
        let members = ranks.iter().map(|&rank| self.shared.members[rank]).collect();
        let stream = self.shared.collectives.stream.child(call).child(colour);
        Self::of(self.shared.endpoint.clone(), members, stream)
    }

    /// A number that is the same on all the group's ranks, and tells it from other groups. Every
    /// message carries it, so none can cross between groups.
    pub fn id(&self) -> u64 {
        self.shared.point_to_point.stream.0
    }

    /// Each rank's number in the whole job.
    pub fn members(&self) -> &[usize] {
        &self.shared.members
    }

    /// What carries this rank's messages, such as `tcp`, or `shm+tcp` if that depends on the peer.
    pub fn backend(&self) -> &'static str {
        self.shared.backend
    }

    /// For each rank, the lowest rank that is known to run on its host. All ranks get the same
    /// list.
    pub fn hosts(&self) -> Vec<usize> {
        let mut lowest = HashMap::new();
        let hosts = self.members().iter().map(|&member| self.transport().host(member));
        hosts.enumerate().map(|(rank, host)| *lowest.entry(host).or_insert(rank)).collect()
    }

    /// How many ranks of the whole job run on this host, this one included.
    pub fn ranks_on_host(&self) -> usize {
        let transport = self.transport();
        let own = transport.host(transport.rank());
        (0..transport.world_size()).filter(|&peer| transport.host(peer) == own).count().max(1)
    }

    /// Whether its backend can move `memory`. All can move the host's.
    pub fn carries(&self, memory: &dyn crate::Memory) -> bool {
        self.transport().carries(memory)
    }

    /// Has a backend that starts on demand get ready to move memory like this in this group, and
    /// returns whether it [can](Self::carries). All the group's ranks make the first call together.
    pub fn prepare_to_carry(&self, memory: &dyn crate::Memory) -> CommResult<bool> {
        let _guard = self.transport().enter();
        self.transport().prepare_to_carry(self, memory)
    }

    /// The bounds on buffering, message size and waiting.
    pub fn limits(&self) -> &Limits {
        &self.shared.endpoint.limits
    }

    /// What this rank has done in this group. Duplicates and subgroups count for themselves.
    pub fn statistics(&self) -> Statistics {
        let plain = self.shared.point_to_point.counters.read();
        let collective = self.shared.collectives.counters.read();
        self.shared.log.with_total(plain.zip(collective, u64::wrapping_add))
    }

    /// The job's first error, if it has failed. Cheap enough to call during a long computation.
    pub fn check(&self) -> CommResult<()> {
        self.transport().failure().map_or(Ok(()), Err)
    }

    /// Ends the job with `error`, unless it has failed already, and returns its first error.
    pub fn fail(&self, error: CommError) -> CommError {
        self.transport().abort(error.clone());
        self.transport().failure().unwrap_or(error)
    }

    pub(crate) fn transport(&self) -> &Endpoint {
        &self.shared.endpoint
    }

    pub(crate) fn for_collectives(&self) -> Self {
        Self { shared: self.shared.clone(), collective: true }
    }

    fn counted_stream(&self) -> &CountedStream {
        if self.collective { &self.shared.collectives } else { &self.shared.point_to_point }
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.counted_stream().counters
    }

    pub(crate) fn log(&self) -> &Log {
        &self.shared.log
    }

    /// The ranks `distance` places after and before this one.
    pub(crate) fn neighbours(&self, distance: usize) -> Neighbours {
        let (rank, ranks) = (self.rank(), self.world_size().max(1));
        Neighbours {
            next: (rank + distance) % ranks,
            previous: (rank + ranks - distance % ranks) % ranks,
        }
    }
}

impl Communicator for Group {
    fn group(&self) -> &Group {
        self
    }

    fn rank(&self) -> usize {
        self.shared.rank
    }

    fn world_size(&self) -> usize {
        self.shared.members.len()
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {} over {})", self.rank(), self.world_size(), self.backend())
    }
}
