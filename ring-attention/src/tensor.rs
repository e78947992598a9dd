//! Between Burn's dtypes and the kernel's.

use burn::{
    backend::DispatchTensor,
    tensor::{DType, Device, Tensor},
};

use crate::{Error, Result, error::require, kernel::Precision};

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

/// Refuses tensors that Burn would panic over if they met, each given by its name and its device.
pub(crate) fn check_devices<'a>(
    tensors: impl IntoIterator<Item = (&'a str, Device)>,
) -> Result<()> {
    let (mut first, mut checkpointing) = (None, None);
    for (name, device) in tensors {
        if let Some(strategy) = device.gradient_checkpointing_strategy() {
            let (other, its) = *checkpointing.get_or_insert((name, strategy));
            require!(
                strategy == its,
                "one of {other} and {name} uses gradient checkpointing and the other does not: make \
                 them on one device"
            );
        }
        let (other, its) = first.get_or_insert((name, device.clone()));
        require!(
            device == *its,
            "{name} is on {device:?}, but {other} is on {its:?}: move them to one device"
        );
    }
    Ok(())
}
