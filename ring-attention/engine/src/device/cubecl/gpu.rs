//! A GPU as a [`Device`].

use std::{fmt, ops::Range};

use comm_core::{ElementType, Memory, Segment};
use cubecl::server::Handle;
use cubecl_environment::stream::StreamId;

use super::{
    backward::BackwardKernel,
    buffer::{GpuBuffer, strides},
    code::quantized::quantize,
    dtype::float,
    forward::{ForwardKernel, finalize_rows},
    queue::Queue,
    staging::GpuStaging,
    wait,
};
use crate::{
    device::{
        Combine, Device, Goal, Kernel, KernelGradients, Outputs, Params, Staging, Upstream, View,
        ViewMut,
    },
    error::{Result, require},
    plan::Rates,
    spec::{Precision, Quantization},
};

/// A GPU that CubeCL drives, through Vulkan or Metal. [`Rank::gpu`](crate::Rank::gpu) gives it.
#[derive(Clone)]
pub struct Gpu {
    device: cubecl::Device,
    queue: Queue,
    /// `None` for that of whichever thread calls.
    stream: Option<StreamId>,
}

impl Gpu {
    pub(crate) fn new(device: &cubecl::Device) -> Result<Self> {
        Self::check(device)?;
        Ok(Self { device: device.clone(), queue: Queue { client: device.client() }, stream: None })
    }

    /// Refuses, by name, a device that cannot run the kernels.
    pub fn check(device: &cubecl::Device) -> Result<()> {
        require!(
            !matches!(device, cubecl::Device::Cuda(_)),
            "{device:?} has kernels of its own: use the feature `cuda`, and in the engine `Rank::cuda`"
        );
        Queue { client: device.client() }.check_driver()
    }

    /// Has its work join this stream, in place of the calling thread's.
    #[must_use]
    pub fn with_stream(self, stream: StreamId) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// What CubeCL calls it.
    pub fn device(&self) -> &cubecl::Device {
        &self.device
    }

    /// Memory that CubeCL has allocated on this GPU, as a buffer that views can borrow.
    pub fn adopt(&self, handle: Handle) -> Result<GpuBuffer> {
        let size = self.queue.fit(&[handle.size_in_used() as usize], 1)?;
        Ok(GpuBuffer::new(&self.queue, handle, size))
    }

    /// Waits for all the work in its stream, for half an hour at most.
    pub fn synchronize(&self) -> Result<()> {
        self.on_stream(|| {
            let done = self.queue.request(|| {
                let done = self.queue.client.sync();
                Box::pin(async { Ok(done.await?) })
            });
            wait(done, || Ok(()))
        })
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.queue == other.queue
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.device.fmt(f)
    }
}

#[expect(private_interfaces, reason = "the trait is sealed by these types")]
impl Device for Gpu {
    type Memory = GpuBuffer;
    type Buffer = GpuBuffer;

    fn supports(&self, dtype: ElementType) -> bool {
        match dtype {
            ElementType::BoolU32 => true,
            ElementType::Bool | ElementType::BoolU8 | ElementType::U8 => {
                self.queue.stores(self.queue.word(1))
            }
            _ => {
                Precision::of("", dtype).is_ok_and(|precision| self.queue.stores(float(precision)))
            }
        }
    }

    fn allocate(&self, bytes: usize) -> Result<GpuBuffer> {
        self.on_stream(|| self.queue.allocate(&[bytes], 1))
    }

    fn upload(&self, bytes: &[u8]) -> Result<GpuBuffer> {
        self.on_stream(|| self.queue.upload(bytes))
    }

    fn download(&self, memory: &GpuBuffer) -> Result<Vec<u8>> {
        self.on_stream(|| memory.download())
    }

    fn rates(&self) -> Rates {
        Rates::STAGED_GPU
    }

    fn signature(&self) -> &'static str {
        ", on GPUs, through host memory"
    }

    fn on_stream<T>(&self, work: impl FnOnce() -> T) -> T {
        match self.stream {
            Some(stream) => stream.executes(work),
            None => work(),
        }
    }

    fn check_view(&self, name: &str, view: View<GpuBuffer>) -> Result<()> {
        require!(view.memory.queue == self.queue, "{name} is on another GPU than {self:?}");
        view.geometry.check(name, view.memory.size())?;
        self.queue.fit(&view.shape(), view.dtype().size()).map(drop)
    }

    fn row_alignment(&self, columns: usize) -> usize {
        super::tiling::vector(columns)
    }

    fn check_written(&self, memory: &GpuBuffer) -> Result<()> {
        Ok(self.queue.client.check([memory.handle()])?)
    }

    fn staging(&self) -> Box<dyn Staging<GpuBuffer>> {
        Box::new(GpuStaging::new(self.queue.clone()))
    }

    fn clear(&self, target: &mut GpuBuffer, bytes: usize) -> Result<()> {
        target.clear(bytes);
        Ok(())
    }

    fn combine(
        &self,
        how: Combine,
        target: &mut GpuBuffer,
        source: &GpuBuffer,
        segments: &mut dyn Iterator<Item = Segment>,
    ) -> Result<()> {
        target.combine(how, source, segments)
    }

    fn round(
        &self,
        target: ViewMut<GpuBuffer>,
        heads: Range<usize>,
        source: &GpuBuffer,
    ) -> Result<()> {
        let rows = target.shape()[2];
        source.round_into(target, heads.start * rows..heads.end * rows)
    }

    fn quantize(
        &self,
        format: Quantization,
        source: View<GpuBuffer>,
        target: &mut GpuBuffer,
        row_bytes: usize,
    ) -> Result<()> {
        let [batch, heads, tokens, columns] = source.shape();
        let (count, dtype) = (batch * heads * tokens, source.dtype());
        let (cubes, threads) = self.queue.spread(count);
        quantize::launch(
            &self.queue.client,
            cubes,
            threads,
            source.memory.of(dtype.size()),
            target.of(4),
            strides(source.geometry, 1),
            columns,
            row_bytes / 4,
            count,
            format.largest(),
            format,
            float(Precision::of("k", dtype)?),
        );
        Ok(())
    }

    fn forward<'a>(
        &'a self,
        params: Params<'a, GpuBuffer>,
        goal: Goal,
        outputs: Outputs<ViewMut<'a, GpuBuffer>>,
    ) -> Result<Box<dyn Kernel<GpuBuffer> + 'a>> {
        Ok(Box::new(ForwardKernel::new(&self.queue, params, goal, outputs)?))
    }

    fn finalize(
        &self,
        states: &GpuBuffer,
        sinks: Option<&[f32]>,
        out: ViewMut<GpuBuffer>,
        lse: ViewMut<GpuBuffer>,
    ) -> Result<()> {
        let rows = 0..out.shape()[..3].iter().product();
        finalize_rows(states, rows, sinks, &Outputs::new(out, lse))
    }

    fn backward<'a>(
        &'a self,
        params: Params<'a, GpuBuffer>,
        upstream: Upstream<View<'a, GpuBuffer>>,
        gradients: KernelGradients<'a, GpuBuffer>,
    ) -> Result<Box<dyn Kernel<GpuBuffer> + 'a>> {
        Ok(Box::new(BackwardKernel::new(&self.queue, params, upstream, gradients)?))
    }
}
