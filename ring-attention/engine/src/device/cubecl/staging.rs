//! How blocks get from one GPU to another.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use comm_core::{Descriptor, Group, Landing, Memory, Message};

use cubecl::{
    bytes::{AllocationProperty, Bytes},
    future::DynFut,
};

#[cfg(all(feature = "cuda", feature = "nccl"))]
use super::direct::Direct;
use super::{
    buffer::{GpuBuffer, on_host},
    queue::Queue,
    wait::wait,
};
use crate::{
    device::Staging,
    error::{Result, zeroed},
};

#[derive(Clone)]
pub(super) enum Route {
    /// Through host memory, which every transport carries.
    Staged,
    #[cfg(all(feature = "cuda", feature = "nccl"))]
    Direct(Direct),
}

impl Route {
    pub(super) fn new(_device: &cubecl::Device, _job: &Group) -> Self {
        #[cfg(all(feature = "cuda", feature = "nccl"))]
        if let Some(direct) = Direct::new(_device, _job) {
            return Self::Direct(direct);
        }
        Self::Staged
    }

    pub(super) fn signature(&self) -> &'static str {
        match self {
            Self::Staged => ", on GPUs, through host memory",
            #[cfg(all(feature = "cuda", feature = "nccl"))]
            Self::Direct(_) => ", on GPUs, from device to device",
        }
    }
}

pub(super) struct GpuStaging {
    queue: Queue,
    route: Route,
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
    pub(super) fn new(queue: Queue, route: Route) -> Self {
        Self { queue, route, awaited: Vec::new() }
    }
}

impl Staging<GpuBuffer> for GpuStaging {
    fn message(
        &mut self,
        descriptor: Descriptor,
        memory: Arc<GpuBuffer>,
        spans: &mut dyn Iterator<Item = Range<usize>>,
    ) -> Result<Message> {
        match &self.route {
            #[cfg(all(feature = "cuda", feature = "nccl"))]
            Route::Direct(direct) => {
                let (mut memory, mut spans) = (memory, spans.collect::<Vec<_>>());
                if spans.windows(2).any(|pair| pair[0].end != pair[1].start) {
                    // One kernel packs them all, where the transport would issue a copy for each.
                    let all = 0..descriptor.bytes();
                    memory = Arc::new(memory.packed(spans.into_iter(), all.end)?);
                    spans = vec![all];
                }
                let lent = direct.lend(memory.clone())?;
                let written = self.queue.client.sync_buffers([memory.handle()]);
                self.awaited.push(Box::pin(async { Ok(written.await?) }));
                Ok(Message::new(descriptor, Arc::new(lent), spans)?)
            }
            Route::Staged if memory.staged => Ok(Message::new(descriptor, memory, spans)?),
            Route::Staged => {
                let size = descriptor.bytes();
                let packed = memory.packed(spans, size)?;
                let download = Arc::new(Download { size, bytes: OnceLock::new() });
                let (read, landed) = (packed.read(), download.clone());
                self.awaited.push(Box::pin(async move {
                    read.await.map(|bytes| drop(landed.bytes.set(bytes)))
                }));
                Ok(Message::new(descriptor, download, std::iter::once(0..size))?)
            }
        }
    }

    fn landing(&mut self, descriptor: Descriptor, mut memory: GpuBuffer) -> Result<Landing> {
        let front = 0..descriptor.bytes();
        match &self.route {
            #[cfg(all(feature = "cuda", feature = "nccl"))]
            Route::Direct(direct) => {
                let lent = direct.lend(Arc::new(memory))?;
                // A kernel in the queue may have yet to read what the memory held before.
                let idle = self.queue.client.sync();
                self.awaited.push(Box::pin(async { Ok(idle.await?) }));
                Ok(Landing::new(descriptor, lent, [front])?)
            }
            Route::Staged => {
                let size = memory.size();
                if Arc::get_mut(&mut memory.stage).is_none_or(|stage| stage.len() < size) {
                    memory.stage = Arc::new(zeroed(&[size])?);
                }
                memory.staged = true;
                Ok(Landing::new(descriptor, memory, [front])?)
            }
        }
    }

    fn landed(&mut self, message: Message) -> Result<Option<Arc<GpuBuffer>>> {
        match &self.route {
            #[cfg(all(feature = "cuda", feature = "nccl"))]
            Route::Direct(_) => Ok(Direct::returned(message)),
            Route::Staged => {
                let size = message.descriptor().bytes();
                let Some(memory) = message.into_memory::<GpuBuffer>() else { return Ok(None) };
                let stage = bytes::Bytes::from_owner(Upload(memory.stage.clone(), size));
                let stage = Bytes::from_shared(stage, AllocationProperty::Native);
                self.queue.client.write(memory.handle(), stage);
                Ok(Some(memory))
            }
        }
    }

    fn is_asynchronous(&self) -> bool {
        true
    }

    fn flush(&mut self, job: &Group) -> Result<()> {
        self.awaited.drain(..).try_for_each(|work| wait(work, || Ok(job.check()?)))
    }
}
