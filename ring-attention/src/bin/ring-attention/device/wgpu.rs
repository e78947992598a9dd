//! The GPUs that Vulkan or Metal drives. Burn lists them and names them.

use burn::{
    backend::{CubeDevice, DispatchDevice},
    tensor::{Device, DeviceType},
};
use ring_attention::check_device;
use ring_attention_engine::{
    Rank,
    cubecl::device::{WgpuDevice, WgpuDeviceKind},
};

use super::Processor;
use crate::{
    console,
    failure::{Failure, Result},
};

/// The devices of the best kind that this host has.
struct Found {
    /// At least one, and all can run the kernels.
    devices: Vec<Device>,
    /// Whether they are only a software driver.
    software: bool,
}

pub(super) fn open(engine: &Rank, local_rank: usize) -> Result<Processor> {
    let Found { mut devices, software } = find()?;
    let burn = devices.swap_remove(local_rank % devices.len());
    if software && local_rank == 0 {
        console::note(&format!("note: wgpu finds no GPU, and uses software: {}", name(&burn)));
    }
    match burn.as_dispatch() {
        DispatchDevice::Cube(gpu) => Ok(Processor::Wgpu { gpu: engine.gpu(gpu)?, burn }),
        _ => Err(Failure::other(format!("{burn:?} is not a GPU"))),
    }
}

pub(super) fn describe() -> Result<String> {
    let Found { devices, software } = find()?;
    Ok(match software {
        false => format!("{} × {}", devices.len(), name(&devices[0])),
        true => format!("no GPU, only software: {}", name(&devices[0])),
    })
}

pub(super) fn name(device: &Device) -> String {
    device.identity().map_or_else(|| format!("{device:?}"), |identity| identity.name)
}

fn find() -> Result<Found> {
    const SOFTWARE: u8 = 2;
    let class = |device: &Device| match device.as_dispatch() {
        DispatchDevice::Cube(CubeDevice::Wgpu(WgpuDevice { kind, .. })) => match kind {
            WgpuDeviceKind::DiscreteGpu(_) => 0,
            WgpuDeviceKind::Cpu => SOFTWARE,
            _ => 1,
        },
        _ => SOFTWARE,
    };
    let mut devices = Device::enumerate(DeviceType::Wgpu).into_vec();
    let best = devices.iter().map(class).min();
    devices.retain(|device| Some(class(device)) == best);
    let first = devices.first().map(check_device).ok_or_else(|| {
        Failure::other(
            "wgpu finds no device: install the Vulkan loader and a driver, or Mesa's lavapipe",
        )
    })?;
    devices.retain(|device| check_device(device).is_ok());
    match first {
        Err(error) if devices.is_empty() => Err(Failure::other(error.to_string())),
        _ => Ok(Found { devices, software: best == Some(SOFTWARE) }),
    }
}
