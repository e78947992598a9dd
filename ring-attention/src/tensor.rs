//! Between Burn's tensors and the kernel's memory.

use burn::{
    backend::{Flex, flex::FlexTensor},
    tensor::{Bytes, DType, Tensor, TensorData},
};

use crate::{
    Error, Result,
    kernel::{Precision, Rows},
};

pub(crate) fn precision(name: &str, dtype: DType) -> Result<Precision> {
    match dtype {
        DType::F32 => Ok(Precision::F32),
        DType::F16 => Ok(Precision::F16),
        DType::BF16 => Ok(Precision::BF16),
        other => {
            Err(Error::InvalidInput(format!("{name} is {}, not f32, f16 or bf16", other.name())))
        }
    }
}

/// The tensor's rows: its own memory if it is contiguous, else a copy.
pub(crate) fn rows<const D: usize>(name: &str, tensor: Tensor<D>) -> Result<Rows<Bytes>> {
    if tensor.is_tracked() {
        let text = format!("{name} requires gradients, and there is no backward pass: detach it");
        return Err(Error::Unsupported(text));
    }
    let size = tensor.dtype().size();
    let tensor = tensor.without_autodiff().try_into_primitive::<Flex>().map_err(|_| {
        Error::Unsupported(format!(
            "{name} is not on the Flex (CPU) device, the only one supported"
        ))
    })?;
    let dense = if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() };
    let empty = dense.layout().num_elements() == 0;
    let offset = if empty { 0 } else { dense.layout().start_offset() * size };
    Ok(Rows { memory: dense.data_arc(), offset })
}

pub(crate) fn from_bytes<const D: usize>(
    bytes: Bytes,
    shape: [usize; D],
    dtype: DType,
) -> Tensor<D> {
    Tensor::from_primitive::<Flex>(FlexTensor::from_data(TensorData::from_bytes(
        bytes, shape, dtype,
    )))
}
