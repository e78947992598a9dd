//! Between Burn's tensors and the kernel's memory.

use burn::{
    backend::{Flex, flex::FlexTensor},
    tensor::{Bool, Bytes, DType, Tensor, TensorData},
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

pub(crate) fn dtype(precision: Precision) -> DType {
    match precision {
        Precision::F32 => DType::F32,
        Precision::F16 => DType::F16,
        Precision::BF16 => DType::BF16,
    }
}

fn elsewhere(name: &str) -> Error {
    Error::Unsupported(format!("{name} is not on the Flex (CPU) device, the only one supported"))
}

/// The tensor's rows: its own memory if it is contiguous, else a copy.
pub(crate) fn rows<const D: usize>(name: &str, tensor: Tensor<D>) -> Result<Rows<Bytes>> {
    tensor.without_autodiff().try_into_primitive::<Flex>().map(dense).map_err(|_| elsewhere(name))
}

/// The same, as a byte for each element.
pub(crate) fn flags(name: &str, tensor: Tensor<4, Bool>) -> Result<Rows<Bytes>> {
    tensor.without_autodiff().try_into_primitive::<Flex>().map(dense).map_err(|_| elsewhere(name))
}

pub(crate) fn dense(tensor: FlexTensor) -> Rows<Bytes> {
    let dense = if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() };
    let empty = dense.layout().num_elements() == 0;
    let offset = if empty { 0 } else { dense.layout().start_offset() * dense.dtype().size() };
    Rows { memory: dense.data_arc(), offset }
}

pub(crate) fn primitive(bytes: Bytes, shape: &[usize], dtype: DType) -> FlexTensor {
    FlexTensor::from_data(TensorData::from_bytes(bytes, shape.to_vec(), dtype))
}
