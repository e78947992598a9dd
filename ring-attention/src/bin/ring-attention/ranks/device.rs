//! The device that a rank computes on.

use std::{sync::mpsc, thread, time::Duration};

use burn::tensor::{Device, StreamId};
use clap::ValueEnum;
use ring_attention::{check_device, comm_core::Group};

use crate::failure::{Failure, Result};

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

    /// The ranks of a host take its devices in turn, as they do for NCCL.
    pub(crate) fn open(self, job: &Group) -> Result<Device> {
        use ring_attention::comm_core::Communicator;
        let (hosts, rank) = (job.hosts(), job.rank());
        let local = hosts[..rank].iter().filter(|&&host| host == hosts[rank]).count();
        let (mut devices, software) = self.devices()?;
        let device = devices.swap_remove(local % devices.len());
        if software && local == 0 {
            crate::note(&format!("note: wgpu finds no GPU, and uses software: {}", name(&device)));
        }
        Ok(device)
    }

    /// At least one, and whether they are only software.
    pub(crate) fn devices(self) -> Result<(Vec<Device>, bool)> {
        self.check()?;
        let (devices, software) = match self {
            #[cfg(feature = "wgpu")]
            Self::Wgpu => adapters(),
            #[cfg(feature = "cuda")]
            Self::Cuda => (Device::enumerate(burn::tensor::DeviceType::Cuda).into_vec(), false),
            _ => (vec![Device::flex()], false),
        };
        match self {
            _ if !devices.is_empty() => Ok((usable(devices)?, software)),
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
fn adapters() -> (Vec<Device>, bool) {
    use burn::backend::{CubeDevice, DispatchDevice};
    use cubecl::device::{WgpuDevice, WgpuDeviceKind};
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
    (devices, best == Some(SOFTWARE))
}

/// What the device calls itself.
pub(crate) fn name(_device: &Device) -> String {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    if let Some(identity) = _device.identity() {
        return identity.name;
    }
    "cpu".into()
}

/// Waits for all the work that this thread has given the device, as long as the library would.
pub(crate) fn finish(device: &Device) -> Result<()> {
    if *device == Device::flex() {
        return Ok(());
    }
    let (device, stream) = (device.clone(), StreamId::current());
    within(Duration::from_secs(30 * 60), move || stream.executes(|| device.sync()))?
        .map_err(|error| Failure::other(format!("the device failed: {error}")))
}

/// Burn's waits have no deadline, so another thread does the waiting, and is left behind if it is late.
fn within<T: Send + 'static>(
    deadline: Duration,
    wait: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (report, outcome) = mpsc::channel();
    let failed = |cause: &dyn std::fmt::Display| {
        Failure::other(format!("the device did not finish: {cause}"))
    };
    thread::Builder::new()
        .spawn(move || drop(report.send(wait())))
        .map_err(|error| failed(&error))?;
    outcome.recv_timeout(deadline).map_err(|error| failed(&error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_for_a_device_that_hangs_ends_at_its_deadline() {
        let (_release, released) = mpsc::channel::<()>();
        let stuck = move || released.recv_timeout(Duration::from_secs(60));
        let failure = within(Duration::from_millis(10), stuck).unwrap_err();
        assert!(failure.to_string().contains("did not finish"), "{failure}");
        assert_eq!(within(Duration::from_secs(60), || 7).unwrap(), 7);
    }
}
