//! Finding the device that a rank computes on.

#[cfg(feature = "wgpu")]
mod wgpu;

use burn::tensor::Device;
use clap::ValueEnum;
#[cfg(feature = "cuda-kernels")]
use ring_attention_engine::Cuda;
use ring_attention_engine::Rank;

use crate::failure::{Failure, Result};

/// The device of one rank.
pub(crate) enum Processor {
    Cpu,
    #[cfg(feature = "wgpu")]
    Wgpu {
        burn: Device,
        gpu: ring_attention_engine::Gpu,
    },
    #[cfg(feature = "cuda-kernels")]
    Cuda(Cuda),
}

impl Processor {
    pub(crate) fn is_cpu(&self) -> bool {
        matches!(self, Self::Cpu)
    }

    /// What the device calls itself.
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Cpu => "cpu".into(),
            #[cfg(feature = "wgpu")]
            Self::Wgpu { burn, .. } => wgpu::name(burn),
            #[cfg(feature = "cuda-kernels")]
            Self::Cuda(cuda) => cuda.name().into(),
        }
    }

    /// The same device as Burn knows it.
    pub(crate) fn burn(&self) -> Result<Device> {
        match self {
            Self::Cpu => Ok(Device::flex()),
            #[cfg(feature = "wgpu")]
            Self::Wgpu { burn, .. } => Ok(burn.clone()),
            #[cfg(feature = "cuda")]
            Self::Cuda(cuda) => Ok(Device::cuda(cuda.ordinal())),
            #[cfg(all(feature = "cuda-kernels", not(feature = "cuda")))]
            Self::Cuda(_) => Err(Failure::input(
                "Burn's CUDA backend is not compiled in: build with the Cargo feature `cuda`",
            )),
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum DeviceName {
    Cpu,
    /// Any GPU, through Vulkan or Metal; without one, a software driver
    Wgpu,
    /// An NVIDIA GPU, through CUDA
    Cuda,
}

impl DeviceName {
    /// Refuses one that is not compiled in.
    pub(crate) fn check(self) -> Result<()> {
        let (name, feature) = match self {
            Self::Wgpu if !cfg!(feature = "wgpu") => ("wgpu", "wgpu"),
            Self::Cuda if !cfg!(feature = "cuda-kernels") => ("cuda", "cuda-kernels"),
            _ => return Ok(()),
        };
        Err(Failure::input(format!(
            "the {name} device is not compiled in: build with the Cargo feature `{feature}`"
        )))
    }

    /// Collective. The ranks of a host take its devices in turn, as they do for NCCL.
    pub(crate) fn open(self, _engine: &Rank) -> Result<Processor> {
        self.check()?;
        match self {
            #[cfg(feature = "wgpu")]
            Self::Wgpu => wgpu::open(_engine, local_rank(_engine)),
            #[cfg(feature = "cuda-kernels")]
            Self::Cuda => {
                let count = Cuda::count().map_err(|error| Failure::other(error.to_string()))?;
                Ok(Processor::Cuda(_engine.cuda(local_rank(_engine) % count.max(1))?))
            }
            _ => Ok(Processor::Cpu),
        }
    }

    /// The devices of this kind that the host has, or why it has none.
    pub(crate) fn describe(self) -> Result<String> {
        self.check()?;
        match self {
            #[cfg(feature = "wgpu")]
            Self::Wgpu => wgpu::describe(),
            #[cfg(feature = "cuda-kernels")]
            Self::Cuda => Ok(format!("{} × {}", Cuda::count()?, Cuda::probe(0)?)),
            _ => Ok(Processor::Cpu.name()),
        }
    }
}

#[cfg(any(feature = "cuda-kernels", feature = "wgpu"))]
fn local_rank(engine: &Rank) -> usize {
    use ring_attention_engine::comm_core::Communicator;
    let (hosts, rank) = (engine.group().hosts(), engine.rank());
    hosts[..rank].iter().filter(|&&host| host == hosts[rank]).count()
}
