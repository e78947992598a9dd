//! The GPUs that CubeCL drives, and their fused kernels.
//!
//! [`code`] runs on the device. The rest chooses the tiles, describes each block and launches it.

mod backward;
mod buffer;
mod code;
#[cfg(all(feature = "cuda", feature = "nccl"))]
mod direct;
mod driver;
mod dtype;
mod forward;
mod gpu;
mod pass;
mod queue;
mod report;
mod staging;
mod tables;
mod tiling;
mod wait;

pub use buffer::GpuBuffer;
pub use gpu::Gpu;
pub use report::failure;
#[cfg(test)]
pub(crate) use tiling::PLANE;
pub use wait::wait;
