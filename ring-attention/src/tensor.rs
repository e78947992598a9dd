//! Between Burn's dtypes and the kernel's.

use burn::{
    backend::DispatchTensor,
    tensor::{DType, Tensor},
};

use crate::{Error, Result, kernel::Precision};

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

/// The tensor's values, out of any graph.
pub(crate) fn detached<const D: usize>(tensor: &Tensor<D>) -> DispatchTensor {
    tensor.clone().without_autodiff().into_dispatch()
}
