//! From a device of Burn's to the engine's.

use burn::tensor::Device;
use ring_attention_engine::{Rank, Result};

use super::lender::Lender;

/// A collective call that can be made on any device.
pub(crate) trait OnDevice {
    type Output;

    fn run<D: Lender>(self, device: D) -> Result<Self::Output>;
}

/// Makes a `call` on the rank's handle for a device of Burn's.
pub(crate) fn dispatch<C: OnDevice>(rank: &Rank, _device: &Device, call: C) -> Result<C::Output> {
    let _guard = rank.guard();
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    match super::cube::cube_device(_device) {
        #[cfg(feature = "cuda")]
        Some(burn::backend::CubeDevice::Cuda(device)) => {
            return call.run(rank.cuda(device.index).map_err(|error| rank.refuse(error))?);
        }
        #[cfg(feature = "wgpu")]
        Some(device) => return call.run(rank.gpu(&device).map_err(|error| rank.refuse(error))?),
        _ => {}
    }
    call.run(rank.cpu().clone())
}
