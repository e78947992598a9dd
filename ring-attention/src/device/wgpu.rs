//! A GPU that Vulkan or Metal drives. The engine's kernels join Burn's own queue.

use burn::{
    backend::{DispatchTensor, TensorMetadata},
    tensor::{DType, TensorData},
};
use ring_attention_engine::{Device as _, ElementType, Gpu, GpuBuffer, Result, Strided};

use super::{
    checks::element_type,
    cube::{lent, tensor_of},
    lender::Lender,
};

/// Converts on the host, from or to a dtype that the device lacks.
fn convert(gpu: &Gpu, buffer: &GpuBuffer, from: DType, to: DType) -> Result<GpuBuffer> {
    let mut bytes = gpu.download(buffer)?;
    let count = bytes.len() / from.size();
    bytes.truncate(count * from.size());
    gpu.upload(TensorData::from_bytes_vec(bytes, [count], from).convert_dtype(to).as_bytes())
}

impl Lender for Gpu {
    type Shared = GpuBuffer;

    fn lend(&self, name: &str, tensor: DispatchTensor) -> Result<Strided<GpuBuffer>> {
        let (given, shape) = (tensor.dtype(), tensor.shape().dims::<4>());
        let dtype = element_type(name, given)?;
        let widened = matches!(given, DType::F16 | DType::BF16) && !self.supports(dtype);
        let dtype = if widened { ElementType::F32 } else { dtype };
        if shape.contains(&0) {
            return self.array(dtype, shape);
        }
        let (handle, strides) = lent(self, name, tensor)?;
        let buffer = Gpu::adopt(self, handle)?;
        let buffer = if widened { convert(self, &buffer, given, DType::F32)? } else { buffer };
        Ok(Strided::new(buffer, dtype, shape).with_strides(strides))
    }

    fn reserve(&self, dtype: ElementType, shape: [usize; 4]) -> Result<GpuBuffer> {
        self.array(dtype, shape).map(Strided::into_memory)
    }

    fn copy_of(&self, values: &[f32]) -> Result<GpuBuffer> {
        self.upload(bytemuck::cast_slice(values))
    }

    fn adopt(
        &self,
        memory: GpuBuffer,
        held: DType,
        shape: &[usize],
        dtype: DType,
    ) -> Result<DispatchTensor> {
        let (memory, held) = match self.supports(element_type("a result", dtype)?) {
            true => (memory, held),
            false => (convert(self, &memory, held, dtype)?, dtype),
        };
        Ok(tensor_of(self.device().clone(), memory.handle().clone(), held, shape, dtype))
    }
}
