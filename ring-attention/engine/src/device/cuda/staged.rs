//! Blocks that travel through host memory, which every transport carries.
//!
//! The copies have streams of their own, so they run beside the kernel. Events order them: a block
//! leaves after the work that wrote it, and arrives after the work that read its buffer before.
#![allow(unsafe_code)]

use std::{
    iter,
    ops::Range,
    sync::{Arc, Weak},
};

use comm_core::{Descriptor, Group, Landing, Memory, Message, segments};

use super::{buffer::CudaBuffer, event::Event, handle::Cuda, pinned::Pinned};
use crate::{
    device::{Combine, Device, Staging},
    error::Result,
};

pub(super) struct Staged {
    cuda: Cuda,
    /// The copies to the host that the next batch sends.
    leaving: Vec<Leaving>,
    /// Blocks that came from the host, which can be passed on with no copy back.
    arrived: Vec<Arrived>,
}

struct Leaving {
    host: Arc<Pinned>,
    /// It is kept from other use until the copy is done.
    _source: Arc<CudaBuffer>,
}

/// Host memory that a block lands in, and where it goes from there.
struct Arriving {
    host: Pinned,
    target: CudaBuffer,
    /// When the kernels are done with what the target held before.
    vacated: Event,
}

struct Arrived {
    /// Nothing can write the buffer while this is alive.
    buffer: Weak<CudaBuffer>,
    copy: Arc<Arriving>,
}

impl Memory for Arriving {
    fn size(&self) -> usize {
        self.host.size()
    }

    fn host(&self) -> Option<&[u8]> {
        self.host.host()
    }

    fn host_mut(&mut self) -> Option<&mut [u8]> {
        self.host.host_mut()
    }
}

/// Some bytes of a buffer that are neighbours.
pub(super) struct Run {
    pub(super) buffer: Arc<CudaBuffer>,
    pub(super) address: u64,
}

impl Run {
    /// The `spans` of `buffer`, which have so many `bytes`. Unless they are neighbours, one kernel packs them.
    pub(super) fn new(
        cuda: &Cuda,
        buffer: Arc<CudaBuffer>,
        spans: &mut dyn Iterator<Item = Range<usize>>,
        bytes: usize,
    ) -> Result<Self> {
        let spans: Vec<_> = spans.collect();
        if spans.windows(2).all(|pair| pair[0].end == pair[1].start) {
            let address = buffer.span(spans.first().map_or(0, |first| first.start), bytes)?;
            return Ok(Self { buffer, address });
        }
        let mut packed = cuda.allocate(bytes)?;
        let moves = &mut segments(spans, iter::once(0..bytes));
        cuda.combine(Combine::Replace, &mut packed, &buffer, moves)?;
        Ok(Self { address: packed.address(), buffer: Arc::new(packed) })
    }
}

impl Staged {
    pub(super) fn new(cuda: &Cuda) -> Self {
        Self { cuda: cuda.clone(), leaving: Vec::new(), arrived: Vec::new() }
    }
}

impl Staging<CudaBuffer> for Staged {
    fn message(
        &mut self,
        descriptor: Descriptor,
        buffer: Arc<CudaBuffer>,
        spans: &mut dyn Iterator<Item = Range<usize>>,
    ) -> Result<Message> {
        let is_copy = |arrived: &&Arrived| arrived.buffer.as_ptr() == Arc::as_ptr(&buffer);
        if let Some(arrived) = self.arrived.iter().find(is_copy) {
            return Ok(Message::new(descriptor, arrived.copy.clone(), spans)?);
        }
        let (card, bytes) = (self.cuda.card, descriptor.bytes());
        let Run { buffer, address } = Run::new(&self.cuda, buffer, spans, bytes)?;
        let mut host = Pinned::new(card, bytes)?;
        Event::after(card, self.cuda.stream)?.hold_back(card.streams.down)?;
        // SAFETY: the run is checked and kept. `flush` waits for the copy before the message is posted.
        unsafe { host.copy_from(address, card.streams.down)? };
        let host = Arc::new(host);
        self.leaving.push(Leaving { host: host.clone(), _source: buffer });
        Ok(Message::new(descriptor, host, iter::once(0..bytes))?)
    }

    fn landing(&mut self, descriptor: Descriptor, target: CudaBuffer) -> Result<Landing> {
        self.arrived.retain(|arrived| arrived.buffer.strong_count() > 0);
        let (card, bytes) = (self.cuda.card, descriptor.bytes());
        let (host, vacated) = (Pinned::new(card, bytes)?, Event::after(card, self.cuda.stream)?);
        Ok(Landing::new(descriptor, Arriving { host, target, vacated }, iter::once(0..bytes))?)
    }

    fn landed(&mut self, message: Message) -> Result<Option<Arc<CudaBuffer>>> {
        let Some(copy) = message.into_memory::<Arriving>() else { return Ok(None) };
        let (Arriving { host, target, vacated }, up) = (&*copy, self.cuda.card.streams.up);
        vacated.hold_back(up)?;
        // SAFETY: the span is checked. All later use of it, and its freeing, wait for the copy.
        unsafe { host.copy_to(target.span(0, host.size())?, up)? };
        host.copied().hold_back(self.cuda.stream)?;
        let buffer = Arc::new(target.clone());
        self.arrived.push(Arrived { buffer: Arc::downgrade(&buffer), copy });
        Ok(Some(buffer))
    }

    fn is_asynchronous(&self) -> bool {
        true
    }

    fn flush(&mut self, job: &Group) -> Result<()> {
        for leaving in &self.leaving {
            leaving.host.copied().wait(|| Ok(job.check()?))?;
        }
        self.leaving.clear();
        Ok(())
    }
}

impl Drop for Staged {
    /// After a failure, the sources of unfinished copies are freed behind those copies.
    fn drop(&mut self) {
        for leaving in &self.leaving {
            leaving.host.copied().hold_back(self.cuda.stream).ok();
        }
    }
}
