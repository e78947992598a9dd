//! Between Burn's tensors and the engine's devices.

mod checks;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod cube;
#[cfg(feature = "cuda")]
mod cuda;
mod dispatch;
mod flex;
mod lender;
mod read;
#[cfg(feature = "wgpu")]
mod wgpu;

pub use checks::check_device;
pub(crate) use checks::{check_devices, detached, element_type};
pub(crate) use dispatch::{OnDevice, dispatch};
pub(crate) use lender::{Lender, Like};
pub(crate) use read::read;
