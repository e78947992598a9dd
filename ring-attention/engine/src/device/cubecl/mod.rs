//! The GPUs that CubeCL drives through Vulkan or Metal, and their fused kernels.
//!
//! [`code`] runs on the device. The rest chooses the tiles, describes each block and launches it.

mod backward;
mod buffer;
mod code;
mod driver;
mod dtype;
mod forward;
mod gpu;
mod pass;
mod queue;
mod staging;
mod tables;
mod tiling;

pub use buffer::GpuBuffer;
pub use gpu::Gpu;
#[cfg(test)]
pub(crate) use tiling::PLANE;

use super::cubecl_runtime::wait;
