//! The tensors of Burn's CubeCL backend, which wait in its queue to be fused.

use std::fmt::Debug;

use burn::{
    backend::{
        BackendTensor, Cube, CubeDevice, Dispatch, DispatchDevice, DispatchKindConversion,
        DispatchTensor, TensorMetadata,
        fusion::{NoOp, get_client, stream::StreamId},
        ir::{BackendIr, InitOperationIr, OperationIr, OperationOutput},
        ops::FloatTensorOps,
    },
    tensor::{DType, Device, Shape},
};
use burn_cubecl::{CubeBackend, kernel::into_contiguous, tensor::CubeTensor};
use ring_attention_engine::{Error, Result, cubecl::server::Handle};

/// `None` if the device is of another kind.
pub(crate) fn cube_device(device: &Device) -> Option<CubeDevice> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(device) => Some(device.clone()),
        _ => None,
    }
}

/// The memory of a tensor of four axes, and the strides of the first three. Burn computes it if it is
/// still in the queue, and copies it if its columns are not neighbours.
pub(super) fn lent(
    gpu: &impl Debug,
    name: &str,
    tensor: DispatchTensor,
) -> Result<(Handle, [usize; 3])> {
    let columns = tensor.shape().dims::<4>()[3];
    let tensor = match <DispatchTensor as DispatchKindConversion<Cube>>::try_into_backend(tensor) {
        Ok(BackendTensor::Float(x)) => x.client.clone().resolve_tensor_float::<CubeBackend>(x),
        Ok(BackendTensor::Bool(x)) => x.client.clone().resolve_tensor_bool::<CubeBackend>(x),
        _ => return Err(Error::InvalidInput(format!("{name} is not on {gpu:?}"))),
    };
    let in_place = tensor.meta.strides()[3] == 1 || columns == 1;
    let tensor = if in_place { tensor } else { into_contiguous(tensor) };
    let strides = std::array::from_fn(|axis| tensor.meta.strides()[axis]);
    Ok((tensor.handle, strides))
}

/// A tensor of `dtype`, from contiguous `memory` that has the dtype `held`.
pub(super) fn tensor_of(
    device: CubeDevice,
    memory: Handle,
    held: DType,
    shape: &[usize],
    dtype: DType,
) -> DispatchTensor {
    let (queue, shape) = (get_client::<CubeBackend>(&device), Shape::from(shape.to_vec()));
    let tensor = CubeTensor::new_contiguous(device.client(), device, shape.clone(), memory, held);
    let handle = CubeBackend::float_tensor_handle(tensor);
    let known = InitOperationIr::create(shape, held, || queue.register_tensor_handle(handle));
    let tensor =
        queue.register(StreamId::current(), OperationIr::Init(known), NoOp::<CubeBackend>::new());
    let tensor = BackendTensor::Float(tensor.output());
    let tensor = <DispatchTensor as DispatchKindConversion<Cube>>::from_backend(tensor);
    if held == dtype { tensor } else { Dispatch::float_cast(tensor, dtype.into()) }
}
