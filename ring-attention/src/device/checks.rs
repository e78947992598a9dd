//! What is checked of Burn's tensors and devices before the engine sees them.

use burn::{
    backend::DispatchTensor,
    tensor::{DType, Device, Tensor},
};
use ring_attention_engine::{ElementType, Error, Result, support::require};

/// Refuses, by name, a GPU that cannot run the kernels. Every call of attention makes this check, but a
/// driver that fails it may crash on Burn's own operations too, so make it before any tensor.
pub fn check_device(_device: &Device) -> Result<()> {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    match super::cube::cube_device(_device) {
        #[cfg(feature = "cuda")]
        Some(burn::backend::CubeDevice::Cuda(gpu)) => {
            drop(ring_attention_engine::Cuda::probe(gpu.index)?)
        }
        #[cfg(feature = "wgpu")]
        Some(gpu) => ring_attention_engine::Gpu::check(&gpu)?,
        _ => {}
    }
    Ok(())
}

/// The engine's name for the dtype of the tensor of this `name`.
pub(crate) fn element_type(name: &str, dtype: DType) -> Result<ElementType> {
    dtype.try_into().map_err(|_| Error::InvalidInput(format!("{name} is quantised: dequantise it")))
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
