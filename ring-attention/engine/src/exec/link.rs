//! Moving rows between the devices of ranks, a batch of messages at a time.

use std::{
    borrow::{Borrow, BorrowMut},
    iter, mem,
    ops::Range,
    sync::Arc,
    vec,
};

use comm_core::{
    Batch, CommError, Communicator, Descriptor, ElementType, Group, Message, Request, segments,
};
use tracing::Span;

use super::{buffer_pool::BufferPool, counters::Counters};
use crate::{
    device::{Combine, Device, Staging, View},
    error::Result,
};

/// That of an [exchange](Link::exchange). The stages of the ring use their numbers, which are lower.
const EXCHANGE_TAG: u64 = 1 << 32;

/// One rank's way to the others, during one call.
pub(crate) struct Link<'a, D: Device> {
    pub(crate) device: &'a D,
    pub(crate) group: &'a Group,
    pub(crate) counters: &'a Counters,
    pub(super) pool: &'a mut BufferPool<D>,
    staging: Box<dyn Staging<D::Buffer>>,
    /// What is to be posted next, and the bytes that it sends and receives.
    batch: Batch,
    sent: usize,
    received: usize,
}

/// A batch that has been posted.
pub(super) struct InFlight {
    request: Request<Vec<Message>>,
    _span: Span,
}

/// The messages that a batch received, in the order in which they were asked for.
pub(super) type Arrivals = vec::IntoIter<Message>;

/// Some bytes of the source of an exchange, and the rank that gets them.
pub(crate) struct Outgoing {
    pub(crate) peer: usize,
    pub(crate) spans: Vec<Range<usize>>,
}

/// How many bytes an exchange gets from a rank.
pub(crate) struct Incoming {
    pub(crate) peer: usize,
    pub(crate) bytes: usize,
}

impl<'a, D: Device> Link<'a, D> {
    pub(crate) fn new(
        device: &'a D,
        group: &'a Group,
        counters: &'a Counters,
        pool: &'a mut BufferPool<D>,
    ) -> Self {
        let (staging, batch) = (device.staging(), Batch::new());
        Self { device, group, counters, pool, staging, batch, sent: 0, received: 0 }
    }

    pub(super) fn is_asynchronous(&self) -> bool {
        self.staging.is_asynchronous()
    }

    /// A buffer that starts with the `spans` of `source`, which have so many `bytes`.
    ///
    /// A transport holds what it sends for as long as it needs, so it is never given the caller's memory.
    pub(super) fn pack(
        &mut self,
        source: &D::Memory,
        spans: impl Iterator<Item = Range<usize>>,
        bytes: usize,
    ) -> Result<Arc<D::Buffer>> {
        let mut buffer = self.pool.take(bytes)?;
        let segments = &mut segments(spans, iter::once(0..bytes));
        self.counters.packing(|| {
            self.device.combine(Combine::Replace, buffer.borrow_mut(), source, segments)
        })?;
        Ok(Arc::new(buffer))
    }

    /// The reverse: combines the start of `buffer` into the `spans` of `target`, and keeps the buffer.
    pub(crate) fn unpack(
        &mut self,
        how: Combine,
        buffer: Arc<D::Buffer>,
        target: &mut D::Memory,
        spans: impl Iterator<Item = Range<usize>>,
    ) -> Result<()> {
        let segments = &mut segments(iter::once(0..usize::MAX), spans);
        self.counters.packing(|| self.device.combine(how, target, (*buffer).borrow(), segments))?;
        self.reclaim(buffer);
        Ok(())
    }

    /// Keeps a buffer that has been sent or received, for later transfers.
    pub(crate) fn reclaim(&mut self, buffer: Arc<D::Buffer>) {
        self.pool.reclaim(buffer);
    }

    /// Adds a send of the `spans` of `buffer` to the next batch.
    pub(super) fn send(
        &mut self,
        peer: usize,
        descriptor: Descriptor,
        buffer: Arc<D::Buffer>,
        mut spans: impl Iterator<Item = Range<usize>>,
    ) -> Result<()> {
        self.sent += descriptor.bytes();
        let message = self.staging.message(descriptor, buffer, &mut spans)?;
        self.batch = mem::take(&mut self.batch).send_unbuffered(peer, message);
        Ok(())
    }

    /// Adds a receive into a buffer of the pool to the next batch.
    pub(super) fn receive(&mut self, peer: usize, descriptor: Descriptor) -> Result<()> {
        self.received += descriptor.bytes();
        let buffer = self.pool.take(descriptor.bytes())?;
        let landing = self.staging.landing(descriptor, buffer)?;
        self.batch = mem::take(&mut self.batch).recv_into(peer, landing);
        Ok(())
    }

    /// Starts the batch. `subject` says what it carries, should it not arrive in time.
    pub(super) fn post(&mut self, subject: &'static str) -> Result<InFlight> {
        self.staging.flush(self.group)?;
        let (sent, received) = (mem::take(&mut self.sent), mem::take(&mut self.received));
        let _span = self.counters.transferring(sent, received);
        Ok(InFlight { request: self.group.post(mem::take(&mut self.batch).about(subject)), _span })
    }

    pub(super) fn wait(&mut self, InFlight { request, _span }: InFlight) -> Result<Arrivals> {
        let arrivals = self.counters.waiting(|| request.wait())?;
        self.staging.end_batch().map(|()| arrivals.into_iter())
    }

    /// The buffer that the next of the `arrivals` landed in.
    pub(super) fn landed(&mut self, arrivals: &mut Arrivals) -> Result<Arc<D::Buffer>> {
        let text = "the transport did not fill the memory that it was given";
        let buffer = arrivals.next().map(|message| self.staging.landed(message)).transpose()?;
        Ok(buffer.flatten().ok_or_else(|| CommError::Serialization(text.into()))?)
    }

    /// Sends spans of `source` to some ranks while it receives from some, all in one batch. It returns
    /// a buffer for each of the `receives`, or `None` for one of no bytes.
    pub(crate) fn exchange(
        &mut self,
        source: View<D::Memory>,
        sends: impl IntoIterator<Item = Outgoing>,
        receives: &[Incoming],
    ) -> Result<Vec<Option<Arc<D::Buffer>>>> {
        let dtype: ElementType = source.dtype();
        let describe = |bytes: usize| {
            Descriptor::new(dtype, [bytes / dtype.size()]).map(|plain| plain.tagged(EXCHANGE_TAG))
        };
        for &Incoming { peer, bytes } in receives.iter().filter(|incoming| incoming.bytes > 0) {
            self.receive(peer, describe(bytes)?)?;
        }
        let mut packed = Vec::new();
        for Outgoing { peer, spans } in sends {
            let bytes = spans.iter().map(Range::len).sum();
            if bytes > 0 {
                let buffer = self.pack(source.memory, spans.into_iter(), bytes)?;
                self.send(peer, describe(bytes)?, buffer.clone(), iter::once(0..bytes))?;
                packed.push(buffer);
            }
        }
        let in_flight = self.post("rows that change hands")?;
        let arrivals = &mut self.wait(in_flight)?;
        packed.into_iter().for_each(|buffer| self.reclaim(buffer));
        let landed = |incoming: &Incoming| (incoming.bytes > 0).then(|| self.landed(arrivals));
        receives.iter().map(landed).map(Option::transpose).collect()
    }
}
