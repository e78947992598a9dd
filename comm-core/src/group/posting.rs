//! Checking a batch, and handing its transfers to the transport.

use std::sync::Arc;

use crate::{
    Batch, CommError, CommResult, Communicator, Group, Message, Request,
    batch::Entry,
    group::{Transport, request::Posted},
    transfer::{BatchStatus, Completion, Incoming, Outgoing, Slot, Stream, Transfer},
};

/// For a message of this many bytes, the transport's thread is woken at once. The caller probably
/// waits for a smaller one right away, and then moves it sooner than that thread would wake.
const WAKE_THREAD_BYTES: usize = 256 << 10;

impl Group {
    /// Like [`post`](Communicator::post), with a request that yields what `finish` makes of the
    /// received messages.
    pub fn start<T>(&self, batch: Batch, finish: fn(Vec<Message>) -> CommResult<T>) -> Request<T> {
        self.start_on(None, batch, finish)
    }

    /// If a `stream` is given, the peers in `batch` are numbers in the whole job, not in this
    /// group.
    pub(crate) fn start_on<T>(
        &self,
        stream: Option<Stream>,
        batch: Batch,
        finish: fn(Vec<Message>) -> CommResult<T>,
    ) -> Request<T> {
        let _guard = self.transport().enter();
        let large = batch.entries.iter().any(|(_, entry)| {
            entry.contents().is_some_and(|(descriptor, _)| descriptor.bytes() >= WAKE_THREAD_BYTES)
        });
        let request =
            Request::new(self.submit(stream, batch).map(|posted| (self.clone(), posted)), finish);
        if large && !request.is_finished() {
            self.transport().rest();
        }
        request
    }

    /// Posts `batch`, waits for it, and returns the received messages.
    pub(crate) fn run(&self, batch: Batch) -> CommResult<Vec<Message>> {
        let mut received = Vec::new();
        self.complete(batch, |message| received.push(message))?;
        Ok(received)
    }

    /// Posts `batch`, waits for it, and passes on the received messages.
    pub(crate) fn complete(&self, batch: Batch, receive: impl FnMut(Message)) -> CommResult<()> {
        // After a panic, this guard ends the job. That makes the transport drop the slices that the
        // caller has lent it.
        let _guard = self.transport().enter();
        let posted = self.submit(None, batch)?;
        posted.wait(self);
        posted.finalize(self, receive)
    }

    fn submit(&self, stream: Option<Stream>, batch: Batch) -> CommResult<Posted> {
        self.check()?;
        let ranks = stream.map_or(self.world_size(), |_| self.transport().world_size());
        let in_job = |peer: usize| if stream.is_some() { peer } else { self.members()[peer] };
        let mut bytes_sent = 0;
        for (peer, entry) in &batch.entries {
            self.validate(*peer, ranks, entry)?;
            if let Entry::Send { message, .. } = entry {
                bytes_sent += message.descriptor().bytes();
            }
        }
        let (rank, stream) =
            (self.members()[self.rank()], stream.unwrap_or(self.counted_stream().stream));
        let slots = batch.entries.iter().map(|(peer, entry)| Slot::pending(in_job(*peer), entry));
        let status = Arc::new(BatchStatus::new(slots));
        let transfer = |(index, (peer, entry)): (usize, (usize, Entry))| {
            let peer = in_job(peer);
            let done = Completion::new(status.clone(), index, peer);
            match entry {
                Entry::Send { message, buffered } => {
                    let collective = self.collective;
                    Transfer::Send(Outgoing { peer, stream, message, buffered, collective, done })
                }
                Entry::Recv { tag, landing } => Transfer::Recv(Incoming {
                    rank,
                    peer,
                    stream,
                    tag,
                    landing,
                    in_place: false,
                    done,
                }),
            }
        };
        if !batch.entries.is_empty() {
            self.counters().sent(1, bytes_sent);
            self.transport().post(batch.entries.into_iter().enumerate().map(transfer).collect());
        }
        Ok(Posted { status, subject: batch.subject })
    }

    fn validate(&self, peer: usize, ranks: usize, entry: &Entry) -> CommResult<()> {
        let refuse = |text| Err(CommError::InvalidConfig(text));
        if peer >= ranks {
            return refuse(format!("there is no rank {peer} in a group of {ranks}"));
        }
        let Some((descriptor, memory)) = entry.contents() else { return Ok(()) };
        let (bytes, limit) = (descriptor.bytes() as u64, self.limits().message);
        if bytes > limit {
            return refuse(format!("{descriptor} has {bytes} bytes; the limit is {limit}"));
        }
        // `Landing::target` lets safe code put other memory in place of what was checked.
        let (extent, size) = (entry.extent(), memory.size());
        if extent > size {
            return refuse(format!("the spans of {descriptor} need {extent} bytes, not {size}"));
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
