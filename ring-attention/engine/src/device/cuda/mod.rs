//! NVIDIA GPUs: our own CUDA C++, compiled by NVRTC when it is first needed.
//!
//! The device knows only addresses and a stream, so any framework can lend it tensors. [`kernels`]
//! does the arithmetic. The rest loads the libraries, owns memory, and moves blocks between ranks.
//! None of it has run on a card.

mod buffer;
mod card;
mod device;
#[cfg(feature = "nccl")]
mod direct;
mod disk_cache;
mod driver;
mod event;
mod handle;
mod hopper;
mod kernels;
mod launch;
mod nvrtc;
mod pinned;
mod source;
mod staged;
mod tensor_map;
mod tuning;

pub use buffer::CudaBuffer;
pub use handle::Cuda;
pub(crate) use {
    card::Capability,
    launch::{Function, Launch},
    source::{Source, SourceFile, source_file},
    tensor_map::{TensorLayout, TensorMap},
};
