//! Waiting for CubeCL, and reading its errors. Our kernels for wgpu need that, and so do Burn's tensors
//! on CUDA.

mod report;
mod wait;

pub use report::failure;
pub use wait::wait;
