//! How blocks get from one GPU to another: through host memory, which every transport carries.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use comm_core::{Descriptor, Group, Landing, Memory, Message};

use cubecl::{
    bytes::{AllocationProperty, Bytes},
    future::DynFut,
};

use super::{
    buffer::{GpuBuffer, on_host},
    queue::Queue,
    wait,
};
use crate::{
    device::Staging,
    error::{Result, zeroed},
};

pub(super) struct GpuStaging {
    queue: Queue,
    /// What the device must do before the next batch is posted. Each has its place in the queue, so
    /// none waits for a kernel that starts later.
    awaited: Vec<DynFut<Result<()>>>,
}

/// Rows on their way to the host, where they land in CubeCL's own pool of buffers.
struct Download {
    size: usize,
    bytes: OnceLock<Bytes>,
}

impl Memory for Download {
    fn size(&self) -> usize {
        self.size
    }

    fn host(&self) -> Option<&[u8]> {
        on_host(self.bytes.get()?)
    }
}

/// Keeps a buffer's host copy alive for as long as the device reads it.
struct Upload(Arc<Vec<u8>>, usize);

impl AsRef<[u8]> for Upload {
    fn as_ref(&self) -> &[u8] {
        &self.0[..self.1]
    }
}

impl GpuStaging {
    pub(super) fn new(queue: Queue) -> Self {
        Self { queue, awaited: Vec::new() }
    }
}

impl Staging<GpuBuffer> for GpuStaging {
    fn message(
        &mut self,
        descriptor: Descriptor,
        memory: Arc<GpuBuffer>,
        spans: &mut dyn Iterator<Item = Range<usize>>,
    ) -> Result<Message> {
        if memory.staged {
            return Ok(Message::new(descriptor, memory, spans)?);
        }
        let size = descriptor.bytes();
        let packed = memory.packed(spans, size)?;
        let download = Arc::new(Download { size, bytes: OnceLock::new() });
        let (read, landed) = (packed.read(), download.clone());
        self.awaited
            .push(Box::pin(async move { read.await.map(|bytes| drop(landed.bytes.set(bytes))) }));
        Ok(Message::new(descriptor, download, std::iter::once(0..size))?)
    }

    fn landing(&mut self, descriptor: Descriptor, mut memory: GpuBuffer) -> Result<Landing> {
        let (front, size) = (0..descriptor.bytes(), memory.size());
        if Arc::get_mut(&mut memory.stage).is_none_or(|stage| stage.len() < size) {
            memory.stage = Arc::new(zeroed(&[size])?);
        }
        memory.staged = true;
        Ok(Landing::new(descriptor, memory, [front])?)
    }

    fn landed(&mut self, message: Message) -> Result<Option<Arc<GpuBuffer>>> {
        let size = message.descriptor().bytes();
        let Some(memory) = message.into_memory::<GpuBuffer>() else { return Ok(None) };
        let stage = bytes::Bytes::from_owner(Upload(memory.stage.clone(), size));
        let stage = Bytes::from_shared(stage, AllocationProperty::Native);
        self.queue.client.write(memory.handle(), stage);
        Ok(Some(memory))
    }

    fn is_asynchronous(&self) -> bool {
        true
    }

    fn flush(&mut self, job: &Group) -> Result<()> {
        self.awaited.drain(..).try_for_each(|work| wait(work, || Ok(job.check()?)))
    }
}
