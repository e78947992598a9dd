use burn::tensor::{Tensor, TensorData, kind::Basic};
use ring_attention_engine::{Error, Result};

/// A tensor's values, from any device. One that fails or hangs is an error.
pub(crate) fn read<const D: usize, K: Basic>(tensor: Tensor<D, K>) -> Result<TensorData> {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    if super::cube::cube_device(&tensor.device()).is_some() {
        return from_gpu(tensor.into_dispatch());
    }
    tensor
        .try_into_data()
        .map_err(|error| Error::InvalidInput(format!("a tensor cannot be read: {error}")))
}

/// Burn's own reads have no deadline, and may put off the copy until its bytes are used.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn from_gpu(tensor: burn::backend::DispatchTensor) -> Result<TensorData> {
    use burn::{
        backend::{
            Dispatch, TensorMetadata,
            ops::{BoolTensorOps, FloatTensorOps, IntTensorOps, QTensorOps},
        },
        tensor::DType,
    };
    use comm_core::Memory;
    use ring_attention_engine::support::{gpu_failure, wait_for_gpu};

    let read = async move {
        let data = match tensor.dtype() {
            DType::QFloat(_) => Dispatch::q_into_data(tensor).await,
            dtype if dtype.is_float() => Dispatch::float_into_data(tensor).await,
            dtype if dtype.is_bool() => Dispatch::bool_into_data(tensor).await,
            _ => Dispatch::int_into_data(tensor).await,
        };
        let data = data.map_err(gpu_failure)?;
        let copied = data.num_elements() == 0 || data.bytes().host().is_some();
        copied.then_some(data).ok_or_else(|| Error::Device("a tensor cannot be read".into()))
    };
    wait_for_gpu(read, || Ok(()))
}
