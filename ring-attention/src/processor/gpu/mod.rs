//! A GPU, with the tensors of Burn's CubeCL backend.

mod courier;
#[cfg(all(feature = "cuda", feature = "nccl"))]
mod direct;
mod tensors;

use burn::{
    backend::{CubeDevice, DispatchDevice, DispatchTensor, TensorMetadata},
    tensor::{DType, Device},
};
use comm_core::{ElementType, Group};
use courier::{Courier, Route};
pub(super) use tensors::read;

use super::{Drive, Processor, Reserves};
use crate::{
    Dimensions, Rates, Result,
    executor::Spares,
    kernel::{
        Goal, Outputs, Precision, Rows, Task, Upstream, Wanted,
        cpu::Cpu,
        gpu::{self, Backward, Buffer, Forward, Gpu},
    },
    tensor,
};

#[derive(Clone)]
pub(crate) struct OnGpu {
    device: CubeDevice,
    gpu: Gpu,
    route: Route,
}

/// The spare memory on the GPU that a rank used last.
pub(super) struct Reserve(CubeDevice, Spares<Buffer>);

impl OnGpu {
    /// `None` if the device is of another kind.
    pub(crate) fn of(device: &Device, job: &Group) -> Option<Self> {
        let device = device.clone().without_autodiff();
        let DispatchDevice::Cube(device) = device.as_dispatch() else { return None };
        let (gpu, route) = (Gpu { client: device.client() }, Route::new(device, job));
        Some(Self { device: device.clone(), gpu, route })
    }
}

impl Processor for OnGpu {
    type Storage = Buffer;

    fn rates(&self) -> Rates {
        let Rates { flops, memory_bandwidth, piece_scale, .. } = Rates::GPU;
        // Through host memory, blocks travel no faster than a CPU's.
        let staged = Rates { flops, memory_bandwidth, piece_scale, ..Rates::CPU };
        if matches!(self.route, Route::Staged) { staged } else { Rates::GPU }
    }

    fn check(&self) -> Result<()> {
        self.gpu.check_driver()
    }

    fn words(&self) -> &'static str {
        self.route.words()
    }

    fn spares<'a>(&self, reserves: &'a mut Reserves) -> &'a mut Spares<Buffer> {
        reserves.gpu.take_if(|Reserve(device, _)| *device != self.device);
        let courier = || Courier::new(self.gpu.clone(), self.route.clone());
        &mut reserves
            .gpu
            .get_or_insert_with(|| Reserve(self.device.clone(), Spares::new(courier())))
            .1
    }

    fn precision(&self, name: &str, dtype: DType) -> Result<Precision> {
        let precision = tensor::precision(name, dtype)?;
        Ok(if self.gpu.holds(precision) { precision } else { Precision::F32 })
    }

    fn rows(&self, name: &str, tensor: DispatchTensor, of: Precision) -> Result<Rows<Buffer>> {
        self.buffer(name, self.cast(tensor, tensor::dtype(of))?).map(Rows::from)
    }

    fn flags(&self, name: &str, tensor: DispatchTensor) -> Result<(Rows<Buffer>, ElementType)> {
        let element = if tensor.dtype().size() == 1 { ElementType::U8 } else { ElementType::U32 };
        Ok((self.buffer(name, tensor)?.into(), element))
    }

    fn tensor(
        &self,
        (rows, precision): (Rows<Buffer>, Precision),
        shape: &[usize],
        dtype: DType,
    ) -> Result<DispatchTensor> {
        self.gpu.check([&*rows.memory])?;
        self.cast(self.adopt(&rows.memory, shape, tensor::dtype(precision)), dtype)
    }

    fn zeros(&self, shape: &[usize], precision: Precision) -> Result<Buffer> {
        self.gpu.zeros(shape, precision)
    }

    fn forward(
        &self,
        _: &mut Cpu,
        task: Task<Buffer>,
        goal: Goal,
        drive: Drive<Buffer>,
    ) -> Result<(Outputs<Buffer>, &'static str)> {
        let mut kernel = Forward::new(&self.gpu, task, goal)?;
        drive(&mut kernel)?;
        Ok(kernel.into_outputs())
    }

    fn conclude(
        &self,
        partials: Buffer,
        dims: &Dimensions,
        precision: Precision,
        sinks: Option<&[f32]>,
    ) -> Result<Outputs<Buffer>> {
        gpu::conclude(&partials, dims, precision, sinks)
    }

    fn backward(
        &self,
        _: &mut Cpu,
        task: Task<Buffer>,
        upstream: Upstream<Buffer>,
        wanted: (Wanted, Precision),
        drive: Drive<Buffer>,
    ) -> Result<[Option<Buffer>; 5]> {
        let mut kernel = Backward::new(&self.gpu, task, upstream, wanted)?;
        drive(&mut kernel)?;
        kernel.into_results()
    }
}
