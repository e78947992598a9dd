//! Device memory, as messages hold it.

use std::{any::Any, fmt, sync::Arc};

use comm_core::{CommResult, Descriptor, Element, Landing, Memory, Message};
use cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr,
    sys::{CUdeviceptr, CUstream},
};

/// A number that can lie in a device buffer. NCCL cannot reduce `i16` and `u16`.
pub trait DeviceElement: Element + DeviceRepr {}

impl<T: Element + DeviceRepr> DeviceElement for T {}

/// A `CudaSlice` as the [`Memory`] of a [`Message`] or a [`Landing`], for transfers of spans.
///
/// A transfer starts after the work that is on the slice's own stream when it is posted, and after
/// whatever cudarc has seen other streams do with it.
pub struct DeviceBuffer(Arc<dyn Slice>);

/// How the owner of an [ordered](DeviceBuffer::ordered) buffer ties a transfer to its own streams. Both
/// methods are called on the backend's thread, with NCCL's stream. An error ends the job.
pub trait StreamOrder: Any + Send + Sync {
    /// Makes the stream wait until the memory is ready for the transfer.
    fn before(&self, stream: CUstream) -> Result<(), String>;

    /// Marks the end of the transfer, which is now in the stream.
    fn after(&self, stream: CUstream) -> Result<OnAbort, String>;
}

/// Called if the job fails before the device has finished a transfer. NCCL is aborted afterwards, and
/// its stream then goes on as if the transfer had succeeded.
pub type OnAbort = Box<dyn FnOnce() + Send>;

pub(crate) trait Slice: Any + Send + Sync {
    fn bytes(&self) -> usize;
    fn cuda_stream(&self) -> &Arc<CudaStream>;
    fn address(&self, reader: &CudaStream) -> CUdeviceptr;
    fn address_mut(&mut self, writer: &CudaStream) -> CUdeviceptr;

    fn order(&self) -> Option<&dyn StreamOrder> {
        None
    }
}

// cudarc returns each address with a guard that would record when the stream has finished with it.
// The guards are dropped at once, which is safe because the host waits for a transfer before it
// lets the slice go.
impl<T: DeviceElement> Slice for CudaSlice<T> {
    fn bytes(&self) -> usize {
        self.num_bytes()
    }

    fn cuda_stream(&self) -> &Arc<CudaStream> {
        self.stream()
    }

    fn address(&self, reader: &CudaStream) -> CUdeviceptr {
        self.device_ptr(reader).0
    }

    fn address_mut(&mut self, writer: &CudaStream) -> CUdeviceptr {
        self.device_ptr_mut(writer).0
    }
}

/// Memory from another allocator than cudarc's.
struct Foreign<O> {
    stream: Arc<CudaStream>,
    address: CUdeviceptr,
    bytes: usize,
    owner: O,
    order: Option<Arc<dyn StreamOrder>>,
}

impl<O: Any + Send + Sync> Slice for Foreign<O> {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn cuda_stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    fn address(&self, _: &CudaStream) -> CUdeviceptr {
        self.address
    }

    fn address_mut(&mut self, _: &CudaStream) -> CUdeviceptr {
        self.address
    }

    fn order(&self) -> Option<&dyn StreamOrder> {
        self.order.as_deref()
    }
}

impl DeviceBuffer {
    /// Takes the slice.
    pub fn new<T: DeviceElement>(slice: CudaSlice<T>) -> Self {
        Self(Arc::new(slice))
    }

    /// Memory from another allocator, such as a tensor library's. A transfer starts after the work
    /// that is on `stream` when it is posted.
    ///
    /// # Safety
    ///
    /// While `owner` lives, there must be so many `bytes` at `address`, in the context of `stream`.
    /// Nothing else may write them during a transfer, or read them during a receive.
    #[allow(unsafe_code)]
    pub unsafe fn foreign(
        stream: Arc<CudaStream>,
        address: CUdeviceptr,
        bytes: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self(Arc::new(Foreign { stream, address, bytes, owner, order: None }))
    }

    /// Foreign memory for which the host does not wait. A batch whose device transfers are each one span
    /// of such memory is complete as soon as it is in NCCL's stream, and only its `owner` can tell when it
    /// is done. If the device does not finish it within the deadline, the job fails. The `stream` only
    /// names the GPU.
    ///
    /// # Safety
    ///
    /// As for [`foreign`](Self::foreign), until NCCL's stream is past what [`StreamOrder::after`] marks.
    #[allow(unsafe_code)]
    pub unsafe fn ordered(
        stream: Arc<CudaStream>,
        address: CUdeviceptr,
        bytes: usize,
        owner: Arc<impl StreamOrder>,
    ) -> Self {
        let order = Some(owner.clone() as _);
        Self(Arc::new(Foreign { stream, address, bytes, owner, order }))
    }

    /// The owner of [foreign](Self::foreign) memory, if it is an `O`.
    pub fn owner<O: Any>(&self) -> Option<&O> {
        (&*self.0 as &dyn Any).downcast_ref::<Foreign<O>>().map(|foreign| &foreign.owner)
    }

    /// Gives the slice back, if its elements are of type `T`.
    pub fn into_slice<T: DeviceElement>(self) -> Option<CudaSlice<T>> {
        Arc::into_inner((self.0 as Arc<dyn Any + Send + Sync>).downcast().ok()?)
    }

    pub(crate) fn of(memory: &dyn Memory) -> Option<&dyn Slice> {
        (memory as &dyn Any).downcast_ref::<Self>().map(|buffer| &*buffer.0)
    }

    /// The address, for a `writer` that has the slice to itself.
    pub(crate) fn address_mut(&mut self, writer: &CudaStream) -> Option<CUdeviceptr> {
        Some(Arc::get_mut(&mut self.0)?.address_mut(writer))
    }

    pub(crate) fn message<T: DeviceElement>(slice: Arc<CudaSlice<T>>) -> CommResult<Message> {
        let (descriptor, all) = (Descriptor::new(T::TYPE, [slice.len()])?, 0..slice.bytes());
        Message::new(descriptor, Arc::new(Self(slice)), [all])
    }

    pub(crate) fn landing<T: DeviceElement>(slice: CudaSlice<T>) -> CommResult<Landing> {
        let (descriptor, all) = (Descriptor::new(T::TYPE, [slice.len()])?, 0..slice.bytes());
        Landing::new(descriptor, Self::new(slice), [all])
    }
}

impl Memory for DeviceBuffer {
    fn size(&self) -> usize {
        self.0.bytes()
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "DeviceBuffer({} bytes on GPU {})",
            self.size(),
            self.0.cuda_stream().context().ordinal()
        )
    }
}
