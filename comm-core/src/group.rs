use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use crate::{
    Batch, CommError, CommResult, Communicator, Limits, Message, Request,
    batch::Entry,
    progress::Progress,
    transport::{Incoming, Outgoing, Solo, Stream, Transfer, Transport},
};

/// A set of ranks with a stream of messages of its own, over some transport.
///
/// Clones are the same group. The rank leaves the job when its last group and request are dropped;
/// a process that exits without dropping them counts as having died.
#[derive(Clone)]
pub struct Group {
    endpoint: Arc<Endpoint>,
    stream: Stream,
    duplicates: Arc<AtomicU64>,
}

struct Endpoint {
    transport: Box<dyn Transport>,
    limits: Limits,
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if thread::panicking() {
            let peer = self.transport.rank();
            self.transport.abort(CommError::Aborted { peer, reason: "it panicked".into() });
        }
    }
}

impl Group {
    /// The group of all the ranks of `transport`.
    pub fn new(transport: impl Transport, limits: Limits) -> Self {
        let endpoint = Arc::new(Endpoint { transport: Box::new(transport), limits });
        Self { endpoint, stream: Stream(0), duplicates: Arc::default() }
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
        let number = self.duplicates.fetch_add(1, Ordering::Relaxed) + 1;
        let stream = self.stream.child(number);
        Self { endpoint: self.endpoint.clone(), stream, duplicates: Arc::default() }
    }

    /// The name of the backend, such as `tcp`.
    pub fn backend(&self) -> &'static str {
        self.transport().name()
    }

    /// For each rank, the lowest rank that is known to run on its host. All ranks get the same list.
    pub fn hosts(&self) -> Vec<usize> {
        (0..self.world_size()).map(|peer| self.transport().host(peer)).collect()
    }

    /// How many of the ranks run on this host, this one included.
    pub fn ranks_on_host(&self) -> usize {
        let hosts = self.hosts();
        hosts.iter().filter(|&host| Some(host) == hosts.get(self.rank())).count().max(1)
    }

    /// The job's first error, if it has failed. Cheap enough to call during a long computation.
    pub fn check(&self) -> CommResult<()> {
        self.transport().failure().map_or(Ok(()), Err)
    }

    pub(crate) fn transport(&self) -> &dyn Transport {
        &*self.endpoint.transport
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.endpoint.limits
    }

    pub(crate) fn for_collectives(&self) -> Self {
        Self { stream: self.stream.child(0), ..self.clone() }
    }

    /// The ranks `distance` places after and before this one.
    pub(crate) fn ring(&self, distance: usize) -> (usize, usize) {
        let (rank, ranks) = (self.rank(), self.world_size().max(1));
        ((rank + distance) % ranks, (rank + ranks - distance % ranks) % ranks)
    }

    /// Ends the job, and returns its first error.
    pub(crate) fn fail(&self, error: CommError) -> CommError {
        self.transport().abort(error.clone());
        self.transport().failure().unwrap_or(error)
    }

    pub(crate) fn submit<T>(
        &self,
        batch: Batch,
        finish: fn(Vec<Message>) -> CommResult<T>,
    ) -> Request<T> {
        let valid = |(peer, entry): &(usize, Entry)| self.validate(*peer, entry);
        if let Err(error) = self.check().and_then(|()| batch.entries.iter().try_for_each(valid)) {
            return Request::refused(error);
        }
        let (progress, completions) = Progress::track(&batch);
        let (rank, stream) = (self.rank(), self.stream);
        let transfers: Vec<_> = (batch.entries.into_iter().zip(completions))
            .map(|((peer, entry), done)| match entry {
                Entry::Send { message, buffered } => {
                    Transfer::Send(Outgoing { peer, stream, message, buffered, done })
                }
                Entry::Recv { tag, landing } => {
                    Transfer::Recv(Incoming { rank, peer, stream, tag, landing, done })
                }
            })
            .collect();
        if !transfers.is_empty() {
            self.transport().post(transfers);
        }
        Request::posted(self.clone(), progress, batch.subject, finish)
    }

    fn validate(&self, peer: usize, entry: &Entry) -> CommResult<()> {
        let refuse = |text| Err(CommError::InvalidConfig(text));
        if peer >= self.world_size() {
            return refuse(format!("there is no rank {peer} in a group of {}", self.world_size()));
        }
        let (descriptor, memory) = match entry {
            Entry::Send { message, .. } => (message.descriptor(), message.memory()),
            Entry::Recv { landing: Some(landing), .. } => (landing.descriptor(), landing.memory()),
            Entry::Recv { landing: None, .. } => return Ok(()),
        };
        let (bytes, limit) = (descriptor.bytes() as u64, self.limits().message);
        if bytes > limit {
            return refuse(format!("{descriptor} has {bytes} bytes; the limit is {limit}"));
        }
        if !self.transport().carries(memory) {
            let backend = self.backend();
            return refuse(format!(
                "the {backend} backend cannot reach the memory of {descriptor}"
            ));
        }
        Ok(())
    }
}

impl Communicator for Group {
    fn group(&self) -> &Group {
        self
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {} over {})", self.rank(), self.world_size(), self.backend())
    }
}
