//! CUDA tensors: their memory, PyTorch's current stream, and its allocator.
#![allow(unsafe_code)]

use pyo3::{intern, prelude::*, sync::PyOnceLock};
use ring_attention_engine::{Cuda, CudaBuffer, Error, Rank, Result, View, ViewMut};

use crate::{device::Lender, tensor::Tensor};

/// The engine takes memory that starts at a multiple of so many bytes.
const ALIGNMENT: usize = 16;

/// The package's side of this module.
fn helpers(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let import = || py.import("ring_attention._cuda").map(Bound::unbind);
    Ok(MODULE.get_or_try_init(py, import)?.bind(py))
}

/// Where on a GPU a tensor lies.
pub(crate) struct GpuMemory {
    pub(crate) ordinal: usize,
    buffer: CudaBuffer,
    /// The bytes of the buffer before the tensor's first.
    skipped: usize,
}

impl GpuMemory {
    /// The `bytes` of `tensor` from `address`.
    pub(crate) fn new(tensor: &Bound<PyAny>, address: usize, bytes: usize) -> PyResult<Self> {
        let ordinal = tensor.call_method0(intern!(tensor.py(), "get_device"))?.extract()?;
        let (skipped, owner) = (address % ALIGNMENT, tensor.clone().unbind());
        // SAFETY: PyTorch's allocations are aligned to more than this, so the bytes that are skipped are
        // in the same one. Once the tensor is freed, PyTorch gives its memory only to later work of its
        // stream. A tensor from another stream is the caller's to order, as for any operator.
        let buffer = unsafe {
            CudaBuffer::foreign(ordinal, (address - skipped) as u64, skipped + bytes, owner)
        };
        Ok(Self { ordinal, buffer: buffer.map_err(crate::errors::raise)?, skipped })
    }
}

/// PyTorch's current stream on one GPU.
#[derive(Clone, Copy)]
pub(crate) struct Stream {
    ordinal: usize,
    handle: usize,
}

impl Stream {
    pub(crate) fn current(py: Python, ordinal: usize) -> Result<Self> {
        let ask =
            || helpers(py)?.call_method1(intern!(py, "current_stream"), (ordinal,))?.extract();
        let handle =
            ask().map_err(|error: PyErr| Error::Unsupported(error.value(py).to_string()))?;
        Ok(Self { ordinal, handle })
    }

    /// The engine's device, with its work on this stream and its memory from PyTorch.
    pub(crate) fn device(self, rank: &Rank) -> Result<Cuda> {
        // SAFETY: PyTorch works in the primary context, and never destroys its streams.
        let cuda = unsafe { rank.cuda(self.ordinal)?.with_stream(self.handle) };
        Ok(cuda.with_allocator(move |bytes| self.allocate(bytes)))
    }

    /// It is called on the thread of the call, whose current stream this is.
    fn allocate(self, bytes: usize) -> Result<CudaBuffer> {
        Python::attach(|py| {
            let allocate = || {
                let tensor =
                    helpers(py)?.call_method1(intern!(py, "empty"), (self.ordinal, bytes))?;
                let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
                GpuMemory::new(&tensor, address, bytes)
            };
            allocate()
                .map(|memory| memory.buffer)
                .map_err(|error| Error::Exhausted(error.to_string()))
        })
    }
}

fn elsewhere(cuda: &Cuda, tensor: &Tensor) -> Error {
    let (name, ordinal) = (tensor.name, cuda.ordinal());
    let place = tensor.gpu.as_ref().map_or("cpu".into(), |gpu| format!("cuda:{}", gpu.ordinal));
    Error::InvalidInput(format!("{name} is on {place}, but the call is on cuda:{ordinal}"))
}

impl Lender for Cuda {
    fn view<'a>(&self, tensor: &'a Tensor) -> Result<View<'a, CudaBuffer>> {
        let own = tensor.gpu.as_ref().filter(|gpu| gpu.ordinal == self.ordinal());
        let gpu = own.ok_or_else(|| elsewhere(self, tensor))?;
        let offset = gpu.skipped / tensor.dtype.size();
        Ok(tensor.geometry()?.with_offset(offset).map(|()| &gpu.buffer))
    }

    fn view_mut<'a>(&self, tensor: &'a mut Tensor) -> Result<ViewMut<'a, CudaBuffer>> {
        let geometry = self.view(tensor)?.map(drop);
        let gpu =
            tensor.gpu.as_mut().ok_or_else(|| Error::Device("a tensor has left it".into()))?;
        Ok(geometry.map(|()| &mut gpu.buffer))
    }

    fn on_host(_: &CudaBuffer) -> Option<&[u8]> {
        None
    }
}
