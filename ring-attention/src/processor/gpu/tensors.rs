//! Between Burn's tensors, which wait in its queue to be fused, and the memory behind them.

use burn::{
    backend::{
        BackendTensor, Cube, Dispatch, DispatchKindConversion, DispatchTensor, TensorMetadata,
        fusion::{NoOp, get_client, stream::StreamId},
        ir::{BackendIr, InitOperationIr, OperationIr, OperationOutput},
        ops::{BoolTensorOps, FloatTensorOps, IntTensorOps, QTensorOps},
    },
    tensor::{DType, Shape, TensorData},
};
use burn_cubecl::{CubeBackend, kernel::into_contiguous, tensor::CubeTensor};
use comm_core::Memory;

use super::OnGpu;
use crate::{
    Error, Result,
    kernel::gpu::{Buffer, failure, wait},
    tensor,
};

/// Burn's own reads have no deadline, and may put off the copy until its bytes are used.
pub(crate) fn read(tensor: DispatchTensor) -> Result<TensorData> {
    let read = async move {
        let data = match tensor.dtype() {
            DType::QFloat(_) => Dispatch::q_into_data(tensor).await,
            dtype if dtype.is_float() => Dispatch::float_into_data(tensor).await,
            dtype if dtype.is_bool() => Dispatch::bool_into_data(tensor).await,
            _ => Dispatch::int_into_data(tensor).await,
        };
        let data = data.map_err(failure)?;
        let copied = data.num_elements() == 0 || data.bytes().host().is_some();
        copied.then_some(data).ok_or_else(|| Error::Device("a tensor cannot be read".into()))
    };
    wait(read, || Ok(()))
}

impl OnGpu {
    /// The tensor's own memory if it is contiguous, else a copy.
    pub(super) fn buffer(&self, name: &str, tensor: DispatchTensor) -> Result<Buffer> {
        let bytes = self.gpu.fit(&tensor.shape(), tensor.dtype().size())?;
        if bytes == 0 {
            return self.gpu.allocate(&[0], 1);
        }
        let tensor =
            match <DispatchTensor as DispatchKindConversion<Cube>>::try_into_backend(tensor) {
                Ok(BackendTensor::Float(x)) => {
                    x.client.clone().resolve_tensor_float::<CubeBackend>(x)
                }
                Ok(BackendTensor::Bool(x)) => {
                    x.client.clone().resolve_tensor_bool::<CubeBackend>(x)
                }
                _ => {
                    return Err(Error::InvalidInput(format!("{name} is not on {:?}", self.device)));
                }
            };
        Ok(Buffer::new(&self.gpu, into_contiguous(tensor).handle, bytes))
    }

    pub(super) fn adopt(&self, buffer: &Buffer, shape: &[usize], dtype: DType) -> DispatchTensor {
        let (client, shape) = (self.gpu.client.clone(), Shape::from(shape.to_vec()));
        let tensor = CubeTensor::new_contiguous(
            client,
            self.device.clone(),
            shape.clone(),
            buffer.handle.clone(),
            dtype,
        );
        let queue = get_client::<CubeBackend>(&self.device);
        let handle = CubeBackend::float_tensor_handle(tensor);
        let known = InitOperationIr::create(shape, dtype, || queue.register_tensor_handle(handle));
        let tensor = queue.register(
            StreamId::current(),
            OperationIr::Init(known),
            NoOp::<CubeBackend>::new(),
        );
        <DispatchTensor as DispatchKindConversion<Cube>>::from_backend(BackendTensor::Float(
            tensor.output(),
        ))
    }

    /// The host converts to and from a dtype that the device lacks.
    pub(super) fn cast(&self, tensor: DispatchTensor, dtype: DType) -> Result<DispatchTensor> {
        let holds = |dtype| tensor::precision("", dtype).is_ok_and(|of| self.gpu.holds(of));
        if tensor.dtype() == dtype {
            return Ok(tensor);
        }
        if holds(dtype) && holds(tensor.dtype()) {
            return Ok(Dispatch::float_cast(tensor, dtype.into()));
        }
        let (shape, given) = (tensor.shape(), tensor.dtype());
        self.gpu.fit(&shape, dtype.size())?;
        let read = self.buffer("a tensor", tensor)?.read();
        let bytes = wait(read, || Ok(()))?[..shape.num_elements() * given.size()].to_vec();
        let data = TensorData::from_bytes_vec(bytes, shape.clone(), given);
        let converted = self.gpu.upload(data.convert_dtype(dtype).as_bytes())?;
        Ok(self.adopt(&converted, &shape, dtype))
    }
}
