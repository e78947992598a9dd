//! A GPU, with the tensors of Burn's CubeCL backend, which wait in its queue to be fused.

use burn::{
    backend::{
        BackendTensor, Cube, CubeDevice, Dispatch, DispatchDevice, DispatchKindConversion,
        DispatchTensor, TensorMetadata,
        fusion::{NoOp, get_client, stream::StreamId},
        ir::{BackendIr, InitOperationIr, OperationIr, OperationOutput},
        ops::FloatTensorOps,
    },
    tensor::{DType, Device, Shape, TensorData},
};
use burn_cubecl::{CubeBackend, kernel::into_contiguous, tensor::CubeTensor};
use ring_attention_engine::{Device as _, ElementType, Error, Gpu, GpuBuffer, Result, Strided};

use super::{checks::element_type, lender::Lender};

/// `None` if the device is of another kind.
pub(crate) fn cube_device(device: &Device) -> Option<CubeDevice> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(device) => Some(device.clone()),
        _ => None,
    }
}

/// Has Burn compute the tensor, if it is still in its queue.
fn resolve(gpu: &Gpu, name: &str, tensor: DispatchTensor) -> Result<CubeTensor> {
    match <DispatchTensor as DispatchKindConversion<Cube>>::try_into_backend(tensor) {
        Ok(BackendTensor::Float(x)) => Ok(x.client.clone().resolve_tensor_float::<CubeBackend>(x)),
        Ok(BackendTensor::Bool(x)) => Ok(x.client.clone().resolve_tensor_bool::<CubeBackend>(x)),
        _ => Err(Error::InvalidInput(format!("{name} is not on {gpu:?}"))),
    }
}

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
        let tensor = resolve(self, name, tensor)?;
        let in_place = tensor.meta.strides()[3] == 1 || shape[3] == 1;
        let tensor = if in_place { tensor } else { into_contiguous(tensor) };
        let strides = std::array::from_fn(|axis| tensor.meta.strides()[axis]);
        let buffer = Gpu::adopt(self, tensor.handle)?;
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
        let (device, shape) = (self.device().clone(), Shape::from(shape.to_vec()));
        let queue = get_client::<CubeBackend>(&device);
        let tensor = CubeTensor::new_contiguous(
            device.client(),
            device,
            shape.clone(),
            memory.handle().clone(),
            held,
        );
        let handle = CubeBackend::float_tensor_handle(tensor);
        let known = InitOperationIr::create(shape, held, || queue.register_tensor_handle(handle));
        let tensor = queue.register(
            StreamId::current(),
            OperationIr::Init(known),
            NoOp::<CubeBackend>::new(),
        );
        let tensor = BackendTensor::Float(tensor.output());
        let tensor = <DispatchTensor as DispatchKindConversion<Cube>>::from_backend(tensor);
        Ok(if held == dtype { tensor } else { Dispatch::float_cast(tensor, dtype.into()) })
    }
}
