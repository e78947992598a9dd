//! Typed sends and receives.

use std::{marker::PhantomData, sync::Arc};

use comm_core::{Batch, CommError, CommResult, Message, Request};
use cudarc::driver::CudaSlice;

use crate::{DeviceBuffer, DeviceElement, NcclComm};

/// Guards a group of calls, none of which waits for another. NCCL sees them only at
/// [`end`](Self::end), so no error or early return can leave its group open.
#[derive(Debug)]
#[must_use = "nothing moves until the group ends"]
pub struct Calls<'a, T> {
    comm: &'a NcclComm,
    batch: CommResult<Batch>,
    element: PhantomData<T>,
}

impl NcclComm {
    /// Opens a group of sends and receives.
    pub fn calls<T: DeviceElement>(&self) -> Calls<'_, T> {
        Calls { comm: self, batch: Ok(Batch::new()), element: PhantomData }
    }

    /// Starts to send a slice, or an `Arc` of one that the caller keeps. It waits for its receive,
    /// and holds up this rank's later transfers until then.
    pub fn isend_device<T: DeviceElement>(
        &self,
        peer: usize,
        values: impl Into<Arc<CudaSlice<T>>>,
    ) -> Request<()> {
        self.calls().send(peer, values).start(|_| Ok(()))
    }

    /// Starts to fill `buffer` from `peer`. The request has it alone, and gives it back.
    pub fn irecv_device<T: DeviceElement>(
        &self,
        peer: usize,
        buffer: CudaSlice<T>,
    ) -> Request<CudaSlice<T>> {
        self.calls().recv(peer, buffer).start(|mut received| slice(received.pop()))
    }

    pub(crate) fn check_device<T>(&self, slice: &CudaSlice<T>) -> CommResult<()> {
        let (given, own) = (slice.context(), &self.context);
        if given.cu_ctx() == own.cu_ctx() {
            return Ok(());
        }
        let (given, own) = (given.ordinal(), own.ordinal());
        Err(CommError::InvalidConfig(format!(
            "a buffer is in a context of GPU {given}, but its rank uses the primary context of GPU {own}"
        )))
    }
}

impl<T: DeviceElement> Calls<'_, T> {
    /// Sends a slice, or an `Arc` of one that the caller keeps, to `peer`.
    pub fn send(mut self, peer: usize, values: impl Into<Arc<CudaSlice<T>>>) -> Self {
        let values = values.into();
        let message = self.comm.check_device(&values).and_then(|()| DeviceBuffer::message(values));
        self.batch = self.batch.and_then(|batch| Ok(batch.send(peer, message?)));
        self
    }

    /// Fills `buffer` from `peer`.
    pub fn recv(mut self, peer: usize, buffer: CudaSlice<T>) -> Self {
        let landing = self.comm.check_device(&buffer).and_then(|()| DeviceBuffer::landing(buffer));
        self.batch = self.batch.and_then(|batch| Ok(batch.recv_into(peer, landing?)));
        self
    }

    /// Starts the calls. The request gives back the buffers of the receives, in their order.
    pub fn end(self) -> Request<Vec<CudaSlice<T>>> {
        self.start(|received| received.into_iter().map(Some).map(slice).collect())
    }

    fn start<R>(self, finish: fn(Vec<Message>) -> CommResult<R>) -> Request<R> {
        self.batch.map_or_else(Request::refused, |batch| self.comm.group.start(batch, finish))
    }
}

fn slice<T: DeviceElement>(message: Option<Message>) -> CommResult<CudaSlice<T>> {
    let buffer = message.and_then(Message::into_memory::<DeviceBuffer>).and_then(Arc::into_inner);
    buffer.and_then(DeviceBuffer::into_slice).ok_or_else(not_returned)
}

pub(crate) fn not_returned() -> CommError {
    CommError::Serialization("the transport did not give the buffer back".into())
}
