//! Lends CubeCL's CUDA memory to NCCL.

use std::sync::Arc;

use comm_core::{Group, Memory, Message};
use comm_nccl::{DeviceBuffer, cudarc::driver::CudaContext};
use cubecl::cuda::CudaRuntime;
use cubecl_runtime::runtime::Runtime;

use super::buffer::GpuBuffer;
use crate::error::Result;

/// The primary context of the GPU, which CubeCL and the transport share.
#[derive(Clone)]
pub(super) struct Direct(Arc<CudaContext>);

/// A buffer, and the guard that keeps it at its address.
struct Loan {
    buffer: Arc<GpuBuffer>,
    _guard: std::sync::Mutex<Box<dyn Send>>,
}

#[allow(unsafe_code)]
impl Direct {
    /// `None` unless the job's transport reaches the memory of this device. The first call may
    /// start NCCL, so all ranks make it together. A failure of the job shows in the call that follows.
    pub(super) fn new(device: &cubecl::Device, job: &Group) -> Option<Self> {
        let cubecl::Device::Cuda(device) = device else { return None };
        let context = CudaContext::new(device.index).ok()?;
        // SAFETY: it has no bytes.
        let probe = unsafe { DeviceBuffer::foreign(context.default_stream(), 0, 0, ()) };
        job.prepare_to_carry(&probe).ok()?.then_some(Self(context))
    }

    /// The device must be done with the buffer before a transfer of it is posted. Fence after this
    /// call, not before: it is what makes this thread's stream wait for the buffer's other streams.
    pub(super) fn lend(&self, buffer: Arc<GpuBuffer>) -> Result<DeviceBuffer> {
        type Server = <CudaRuntime as Runtime>::Server;
        let guard = buffer.queue.client.get_resource::<Server>(buffer.handle().clone())?;
        let (address, size) = (guard.resource().ptr, buffer.size());
        let loan = Loan { buffer, _guard: std::sync::Mutex::new(Box::new(guard)) };
        // SAFETY: the guard keeps `size` bytes at that address, in this context. The executor changes
        // no memory that a message holds, and a landing has its buffer to itself. `GpuStaging` waits for
        // earlier kernels before either is posted.
        Ok(unsafe { DeviceBuffer::foreign(self.0.default_stream(), address, size, loan) })
    }

    pub(super) fn returned(message: Message) -> Option<Arc<GpuBuffer>> {
        Some(message.into_memory::<DeviceBuffer>()?.owner::<Loan>()?.buffer.clone())
    }
}
