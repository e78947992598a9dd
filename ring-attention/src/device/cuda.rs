//! An NVIDIA GPU, with the tensors of Burn's CUDA backend. This has been compiled, and never run.
//!
//! CubeCL hides its streams, so no event can order them and the engine's. The host waits instead: for
//! CubeCL before a call, and for the engine after it.

use std::{
    borrow::{Borrow, BorrowMut},
    sync::Mutex,
};

use burn::{
    backend::{CubeDevice, DispatchTensor, TensorMetadata},
    tensor::DType,
};
use comm_core::Communicator;
use cubecl::{
    cuda::{CudaDevice, CudaRuntime},
    server::Handle,
};
use cubecl_runtime::runtime::Runtime;
use ring_attention_engine::{
    Cuda, CudaBuffer, ElementType, Error, Rank, Result, Strided, support::wait_for_gpu,
};

use super::{
    checks::element_type,
    cube::{lent, tensor_of},
    lender::Lender,
};

/// Memory of CubeCL's, as both it and the engine know it.
#[derive(Clone)]
pub(crate) struct CudaMemory {
    handle: Handle,
    buffer: CudaBuffer,
}

impl Borrow<CudaBuffer> for CudaMemory {
    fn borrow(&self) -> &CudaBuffer {
        &self.buffer
    }
}

impl BorrowMut<CudaBuffer> for CudaMemory {
    fn borrow_mut(&mut self) -> &mut CudaBuffer {
        &mut self.buffer
    }
}

fn cube(cuda: &Cuda) -> CubeDevice {
    CubeDevice::Cuda(CudaDevice::new(cuda.ordinal()))
}

/// It also makes this thread's stream in CubeCL wait for the others that use the memory. CubeCL aligns
/// every handle to far more than the engine asks.
#[allow(unsafe_code)]
fn borrow(cuda: &Cuda, handle: Handle) -> Result<CudaMemory> {
    type Server = <CudaRuntime as Runtime>::Server;
    let guard = cube(cuda).client().get_resource::<Server>(handle.clone())?;
    let (address, size) = (guard.resource().ptr, handle.size_in_used() as usize);
    // SAFETY: the guard keeps the bytes at that address, in the primary context. Between `before_call`
    // and `after_call` they are the engine's, and Burn writes no tensor that has another holder.
    let buffer = unsafe { CudaBuffer::foreign(cuda.ordinal(), address, size, Mutex::new(guard))? };
    Ok(CudaMemory { handle, buffer })
}

impl Lender for Cuda {
    type Shared = CudaMemory;

    fn lend(&self, name: &str, tensor: DispatchTensor) -> Result<Strided<CudaMemory>> {
        let (dtype, shape) = (element_type(name, tensor.dtype())?, tensor.shape().dims::<4>());
        if shape.contains(&0) {
            return Ok(Strided::new(self.reserve(dtype, shape)?, dtype, shape));
        }
        let (handle, strides) = lent(self, name, tensor)?;
        Ok(Strided::new(borrow(self, handle)?, dtype, shape).with_strides(strides))
    }

    fn reserve(&self, dtype: ElementType, shape: [usize; 4]) -> Result<CudaMemory> {
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &axis| bytes.checked_mul(axis));
        let too_many = || Error::Exhausted(format!("there is no memory for {shape:?} elements"));
        borrow(self, cube(self).client().empty(bytes.ok_or_else(too_many)?.max(4)))
    }

    fn copy_of(&self, values: &[f32]) -> Result<CudaMemory> {
        borrow(self, cube(self).client().create_from_slice(bytemuck::cast_slice(values)))
    }

    fn adopt(
        &self,
        memory: CudaMemory,
        held: DType,
        shape: &[usize],
        dtype: DType,
    ) -> Result<DispatchTensor> {
        Ok(tensor_of(cube(self), memory.handle, held, shape, dtype))
    }

    fn before_call(&self) -> Result<()> {
        let done = cube(self).client().sync();
        wait_for_gpu(async { Ok(done.await?) }, || Ok(()))
    }

    fn after_call(&self, rank: &Rank) -> Result<()> {
        self.synchronize()?;
        // A rank may have been lost while the device worked through its queue.
        Ok(rank.group().check()?)
    }
}
