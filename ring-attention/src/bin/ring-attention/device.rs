//! Finding the device that a rank computes on. Burn lists the GPUs and names them.

use burn::tensor::Device;
use clap::ValueEnum;
use ring_attention::check_device;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
use ring_attention_engine::Gpu;
use ring_attention_engine::{Rank, comm_core::Communicator};

use crate::{
    console,
    failure::{Failure, Result},
};

/// The device of one rank.
pub(crate) struct Processor {
    /// The same device as Burn knows it.
    pub(crate) burn: Device,
    /// `None` on the CPU.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub(crate) gpu: Option<Gpu>,
}

impl Processor {
    pub(crate) fn is_cpu(&self) -> bool {
        self.burn == Device::flex()
    }

    pub(crate) fn name(&self) -> String {
        name(&self.burn)
    }
}

/// The devices of one kind that this host has.
pub(crate) struct Found {
    /// At least one.
    pub(crate) devices: Vec<Device>,
    /// Whether they are only a software driver.
    pub(crate) software: bool,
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
        let feature = match self {
            Self::Wgpu if !cfg!(feature = "wgpu") => "wgpu",
            Self::Cuda if !cfg!(feature = "cuda") => "cuda",
            _ => return Ok(()),
        };
        Err(Failure::input(format!(
            "the {feature} device is not compiled in: build with the Cargo feature `{feature}`"
        )))
    }

    /// Collective. The ranks of a host take its devices in turn, as they do for NCCL.
    pub(crate) fn open(self, engine: &Rank) -> Result<Processor> {
        let (hosts, rank) = (engine.group().hosts(), engine.rank());
        let local = hosts[..rank].iter().filter(|&&host| host == hosts[rank]).count();
        let Found { mut devices, software } = self.find()?;
        let device = devices.swap_remove(local % devices.len());
        if software && local == 0 {
            console::note(&format!(
                "note: wgpu finds no GPU, and uses software: {}",
                name(&device)
            ));
        }
        Ok(Processor {
            #[cfg(any(feature = "cuda", feature = "wgpu"))]
            gpu: match device.as_dispatch() {
                burn::backend::DispatchDevice::Cube(gpu) => Some(engine.gpu(gpu)?),
                _ => None,
            },
            burn: device,
        })
    }

    pub(crate) fn find(self) -> Result<Found> {
        self.check()?;
        let Found { devices, software } = match self {
            #[cfg(feature = "wgpu")]
            Self::Wgpu => adapters(),
            #[cfg(feature = "cuda")]
            Self::Cuda => Found {
                devices: Device::enumerate(burn::tensor::DeviceType::Cuda).into_vec(),
                software: false,
            },
            _ => Found { devices: vec![Device::flex()], software: false },
        };
        match self {
            _ if !devices.is_empty() => Ok(Found { devices: usable(devices)?, software }),
            Self::Cuda => Err(Failure::other("CUDA finds no GPU: check nvidia-smi")),
            _ => Err(Failure::other(
                "wgpu finds no device: install the Vulkan loader and a driver, or Mesa's lavapipe",
            )),
        }
    }
}

/// Those that can run the kernels, or why the first cannot if there are none.
fn usable(mut devices: Vec<Device>) -> Result<Vec<Device>> {
    let first = devices.first().map_or(Ok(()), check_device);
    devices.retain(|device| check_device(device).is_ok());
    match first {
        Err(error) if devices.is_empty() => Err(Failure::other(error.to_string())),
        _ => Ok(devices),
    }
}

/// Those of the best kind that there is.
#[cfg(feature = "wgpu")]
fn adapters() -> Found {
    use burn::backend::{CubeDevice, DispatchDevice};
    use ring_attention_engine::cubecl::device::{WgpuDevice, WgpuDeviceKind};
    const SOFTWARE: u8 = 2;
    let class = |device: &Device| match device.as_dispatch() {
        DispatchDevice::Cube(CubeDevice::Wgpu(WgpuDevice { kind, .. })) => match kind {
            WgpuDeviceKind::DiscreteGpu(_) => 0,
            WgpuDeviceKind::Cpu => SOFTWARE,
            _ => 1,
        },
        _ => SOFTWARE,
    };
    let mut devices = Device::enumerate(burn::tensor::DeviceType::Wgpu).into_vec();
    let best = devices.iter().map(class).min();
    devices.retain(|device| Some(class(device)) == best);
    Found { devices, software: best == Some(SOFTWARE) }
}

/// What the device calls itself.
pub(crate) fn name(_device: &Device) -> String {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    if let Some(identity) = _device.identity() {
        return identity.name;
    }
    "cpu".into()
}
