//! The devices that attention runs on. Each joins Burn's tensors to its kernels and to the transport.

#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod host;

use burn::{
    backend::DispatchTensor,
    tensor::{Bytes, DType, Device, Tensor, TensorData, kind::Basic},
};
use comm_core::ElementType;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) use gpu::OnGpu;
pub(crate) use host::Host;

use crate::{
    Dimensions, Error, Rates, Result,
    executor::Spares,
    kernel::{Goal, Kernel, Outputs, Precision, Rows, Storage, Task, Upstream, Wanted, cpu::Cpu},
};

/// A tensor's values, from any device. One that fails or hangs is an error.
pub(crate) fn read<const D: usize, K: Basic>(tensor: Tensor<D, K>) -> Result<TensorData> {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    if let burn::backend::DispatchDevice::Cube(_) = tensor.device().without_autodiff().as_dispatch()
    {
        return gpu::read(tensor.into_dispatch());
    }
    tensor
        .try_into_data()
        .map_err(|error| Error::InvalidInput(format!("a tensor cannot be read: {error}")))
}

/// Refuses, by name, a GPU that cannot run the kernels. Every call of attention makes this check, but a
/// driver that fails it may crash on Burn's own operations too, so make it before any tensor.
pub fn check_device(_device: &Device) -> Result<()> {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    if let Some(gpu) = OnGpu::of(_device, &comm_core::Group::solo()) {
        return gpu.check();
    }
    Ok(())
}

/// Takes a kernel through all the blocks of a pass.
pub(crate) type Drive<'a, M> = &'a mut dyn FnMut(&mut dyn Kernel<Storage = M>) -> Result<()>;

/// A rank's spare memory, on each kind of device.
pub(crate) struct Reserves {
    host: Spares<Bytes>,
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    gpu: Option<gpu::Reserve>,
}

impl Default for Reserves {
    fn default() -> Self {
        Self {
            host: Spares::new(Host),
            #[cfg(any(feature = "cuda", feature = "wgpu"))]
            gpu: None,
        }
    }
}

/// One device. The tensors that it is given are on it, and do not use autodiff.
pub(crate) trait Processor: Clone + Send + Sync + 'static {
    type Storage: Storage;

    /// What its calls are planned with.
    fn rates(&self) -> Rates;

    /// Refuses, by name, a device that cannot run the kernels.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Where the call runs and how its blocks travel, for the ranks to compare.
    fn words(&self) -> &'static str;

    fn spares<'a>(&self, reserves: &'a mut Reserves) -> &'a mut Spares<Self::Storage>;

    /// What a tensor of `dtype` is held in during a call.
    fn precision(&self, name: &str, dtype: DType) -> Result<Precision>;

    fn rows(
        &self,
        name: &str,
        tensor: DispatchTensor,
        precision: Precision,
    ) -> Result<Rows<Self::Storage>>;

    /// The rows of a tensor of bools, and the integers that stand for them.
    fn flags(
        &self,
        name: &str,
        tensor: DispatchTensor,
    ) -> Result<(Rows<Self::Storage>, ElementType)>;

    /// Undoes [`rows`](Self::rows), for memory from [`zeros`](Self::zeros) or from a pass.
    fn tensor(
        &self,
        values: (Rows<Self::Storage>, Precision),
        shape: &[usize],
        dtype: DType,
    ) -> Result<DispatchTensor>;

    fn zeros(&self, shape: &[usize], precision: Precision) -> Result<Self::Storage>;

    /// The arrays that the `goal` needs, and the name of the kernel that ran.
    fn forward(
        &self,
        cpu: &mut Cpu,
        task: Task<Self::Storage>,
        goal: Goal,
        drive: Drive<Self::Storage>,
    ) -> Result<(Outputs<Self::Storage>, &'static str)>;

    /// The output and the log-sum-exp, from partial results over all the keys and a sink for each head.
    fn conclude(
        &self,
        partials: Self::Storage,
        dims: &Dimensions,
        precision: Precision,
        sinks: Option<&[f32]>,
    ) -> Result<Outputs<Self::Storage>>;

    /// The gradients of q, k, v, the sinks and the bias. Those of k and v have the precision that
    /// comes with `wanted`, and the last two are f32.
    fn backward(
        &self,
        cpu: &mut Cpu,
        task: Task<Self::Storage>,
        upstream: Upstream<Self::Storage>,
        wanted: (Wanted, Precision),
        drive: Drive<Self::Storage>,
    ) -> Result<[Option<Self::Storage>; 5]>;
}
