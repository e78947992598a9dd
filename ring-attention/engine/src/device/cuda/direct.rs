//! Blocks that go from device to device, over NCCL.
//!
//! The host waits for the other ranks' hosts, and never for a device. A batch is complete once it is in
//! NCCL's stream, and events order that stream and ours.
#![allow(unsafe_code)]

use std::{
    iter,
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
};

use comm_core::{Descriptor, Group, Landing, Memory, Message};
use comm_nccl::{
    DeviceBuffer, OnAbort, StreamOrder,
    cudarc::driver::{CudaContext, CudaStream, sys::CUstream},
};

use super::{
    buffer::CudaBuffer,
    event::Event,
    handle::Cuda,
    launch::{Function, GUARD, Launch},
    pinned::Pinned,
    staged::Run,
};
use crate::{
    device::Staging,
    error::{Error, Result},
};

/// That a job's transport reaches the memory of a GPU.
#[derive(Clone)]
pub(super) struct Route {
    /// It only tells the transport which GPU a buffer is on.
    place: Arc<CudaStream>,
    guard: Function,
    /// Whether a batch is posted that our stream has not yet been told to wait for.
    pub(super) is_transferring: Arc<AtomicBool>,
}

impl Route {
    /// `None` if the transport does not. The first call may start NCCL, so all ranks make it together.
    pub(super) fn find(cuda: &Cuda, job: &Group) -> Result<Option<Self>> {
        let known = cuda.per_card::<OnceLock<Arc<CudaStream>>>();
        // cudarc leaves its context current, and `within` puts the caller's back.
        let found = cuda.card.within(|_| {
            let place = match known.get() {
                Some(place) => place.clone(),
                None => {
                    let context = CudaContext::new(cuda.ordinal())
                        .map_err(|error| Error::Device(error.to_string()))?;
                    known.get_or_init(|| context.default_stream()).clone()
                }
            };
            // SAFETY: it has no bytes.
            let probe = unsafe { DeviceBuffer::foreign(place.clone(), 0, 0, ()) };
            Ok::<_, Error>(job.prepare_to_carry(&probe)?.then_some(place))
        });
        let Some(place) = found?? else { return Ok(None) };
        let guard = cuda.function(&GUARD, "spoil_if_aborted")?;
        Ok(Some(Self { place, guard, is_transferring: Arc::default() }))
    }
}

pub(super) struct Direct {
    cuda: Cuda,
    route: Route,
    /// Those of the current batch.
    loans: Vec<Arc<Loan>>,
}

/// A buffer that NCCL's stream has for a while. Our stream waits for that before the buffer is let go.
struct Loan {
    cuda: Cuda,
    buffer: Arc<CudaBuffer>,
    /// When our stream is done with the buffer, and when NCCL's is.
    ready: Event,
    done: Event,
    /// For a receive.
    guard: Option<Guard>,
}

/// What keeps a block that an abort has cut short from passing for data: see `guard.cu`.
struct Guard {
    kernel: Function,
    /// One word, which the kernel reads from the host's memory.
    aborted: Arc<Pinned>,
    bytes: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct GuardParams {
    aborted: u64,
    block: u64,
    bytes: u64,
}

impl Loan {
    fn end_on(&self, stream: usize) -> Result<OnAbort> {
        let Some(Guard { kernel, aborted, bytes }) = &self.guard else {
            return self.done.record(stream).map(|()| Box::new(|| ()) as OnAbort);
        };
        let (block, bytes) = (self.buffer.span(0, *bytes)?, *bytes as u64);
        let params = GuardParams { aborted: aborted.address(), block, bytes };
        // SAFETY: the stream is the transport's, on this GPU. The block is checked, and is lent to that
        // stream. Page-locked memory has one address for the host and the device, and is never freed.
        unsafe {
            let launch = Launch { grid: [1; 3], threads: 256, shared: 0 };
            self.cuda.clone().with_stream(stream).launch(*kernel, launch, &params)?;
        }
        aborted.copied().record(stream)?;
        self.done.record(stream)?;
        let aborted = aborted.clone();
        Ok(Box::new(move || {
            // SAFETY: the block is aligned to a page, and nothing else on the host touches it any more.
            unsafe { AtomicU32::from_ptr(aborted.address() as *mut u32) }
                .store(1, Ordering::SeqCst);
        }))
    }
}

impl StreamOrder for Loan {
    fn before(&self, stream: CUstream) -> Result<(), String> {
        self.ready.hold_back(stream as usize).map_err(|error| error.to_string())
    }

    fn after(&self, stream: CUstream) -> Result<OnAbort, String> {
        self.end_on(stream as usize).map_err(|error| error.to_string())
    }
}

impl Drop for Loan {
    /// A call that fails may end before it has waited for its batch.
    fn drop(&mut self) {
        self.done.hold_back(self.cuda.stream).ok();
    }
}

impl Direct {
    pub(super) fn new(cuda: &Cuda, route: &Route) -> Self {
        Self { cuda: cuda.clone(), route: route.clone(), loans: Vec::new() }
    }

    fn lend(&mut self, buffer: Arc<CudaBuffer>, guard: Option<Guard>) -> Result<DeviceBuffer> {
        let (cuda, address, size) = (self.cuda.clone(), buffer.address(), buffer.size());
        let (ready, done) = (Event::after(cuda.card, cuda.stream)?, Event::new(cuda.card)?);
        let loan = Arc::new(Loan { cuda, buffer, ready, done, guard });
        self.loans.push(loan.clone());
        // SAFETY: the loan keeps the buffer until our stream waits for the transfer. The executor changes
        // no memory that a message holds, and a landing has its buffer to itself.
        Ok(unsafe { DeviceBuffer::ordered(self.route.place.clone(), address, size, loan) })
    }
}

impl Staging<CudaBuffer> for Direct {
    fn message(
        &mut self,
        descriptor: Descriptor,
        buffer: Arc<CudaBuffer>,
        spans: &mut dyn Iterator<Item = Range<usize>>,
    ) -> Result<Message> {
        let bytes = descriptor.bytes();
        let Run { buffer, address } = Run::new(&self.cuda, buffer, spans, bytes)?;
        let start = (address - buffer.address()) as usize;
        let lent = Arc::new(self.lend(buffer, None)?);
        Ok(Message::new(descriptor, lent, iter::once(start..start + bytes))?)
    }

    fn landing(&mut self, descriptor: Descriptor, buffer: CudaBuffer) -> Result<Landing> {
        let (bytes, aborted) = (descriptor.bytes(), Pinned::with_bytes(self.cuda.card, &[0; 4])?);
        let guard = Guard { kernel: self.route.guard, aborted: Arc::new(aborted), bytes };
        let lent = self.lend(Arc::new(buffer), Some(guard))?;
        Ok(Landing::new(descriptor, lent, iter::once(0..bytes))?)
    }

    fn flush(&mut self, _job: &Group) -> Result<()> {
        self.route.is_transferring.store(!self.loans.is_empty(), Ordering::Relaxed);
        Ok(())
    }

    fn end_batch(&mut self) -> Result<()> {
        self.route.is_transferring.store(false, Ordering::Relaxed);
        self.loans.drain(..).try_for_each(|loan| loan.done.hold_back(self.cuda.stream))
    }

    fn landed(&mut self, message: Message) -> Result<Option<Arc<CudaBuffer>>> {
        let lent = message.into_memory::<DeviceBuffer>();
        Ok(lent.and_then(|lent| Some(lent.owner::<Arc<Loan>>()?.buffer.clone())))
    }
}
