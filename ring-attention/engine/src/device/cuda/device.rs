//! An NVIDIA GPU as a [`Device`].

use std::ops::Range;

use comm_core::{ElementType, Memory, Segment};

use super::{buffer::CudaBuffer, handle::Cuda, kernels, staged::Staged};
use crate::{
    device::{
        Combine, Device, Goal, Kernel, KernelGradients, Outputs, Params, Staging, Upstream, View,
        ViewMut,
    },
    error::Result,
    plan::Rates,
    spec::{Precision, Quantization},
};

#[expect(private_interfaces, reason = "the trait is sealed by these types")]
impl Device for Cuda {
    type Memory = CudaBuffer;
    type Buffer = CudaBuffer;

    const QUANTIZED_ALIGNMENT: usize = 16;

    fn supports(&self, dtype: ElementType) -> bool {
        use ElementType::{Bool, BoolU8, BoolU32, U8};
        matches!(dtype, Bool | BoolU8 | BoolU32 | U8) || Precision::of("", dtype).is_ok()
    }

    fn allocate(&self, bytes: usize) -> Result<CudaBuffer> {
        self.scratch(&[bytes], 1)
    }

    fn upload(&self, bytes: &[u8]) -> Result<CudaBuffer> {
        self.filled(self.allocate(bytes.len())?, bytes)
    }

    fn download(&self, memory: &CudaBuffer) -> Result<Vec<u8>> {
        self.read(memory)
    }

    fn rates(&self) -> Rates {
        if self.is_direct() { Rates::GPU } else { Rates::STAGED_GPU }
    }

    fn signature(&self) -> &'static str {
        match self.is_direct() {
            true => ", on GPUs with CUDA, from device to device",
            false => ", on GPUs with CUDA, through host memory",
        }
    }

    /// Its allocator keeps them, and knows which stream may have them next.
    fn keeps_buffers(&self) -> bool {
        false
    }

    fn check_view(&self, name: &str, view: View<CudaBuffer>) -> Result<()> {
        self.check_owner(name, view.memory)?;
        view.geometry.check(name, view.memory.size())
    }

    fn row_alignment(&self, columns: usize) -> usize {
        kernels::row_alignment(columns)
    }

    fn staging(&self) -> Box<dyn Staging<CudaBuffer>> {
        #[cfg(feature = "nccl")]
        if let Some(route) = &self.direct {
            return Box::new(super::direct::Direct::new(self, route));
        }
        Box::new(Staged::new(self))
    }

    fn clear(&self, target: &mut CudaBuffer, bytes: usize) -> Result<()> {
        self.zero(target, bytes)
    }

    fn combine(
        &self,
        how: Combine,
        target: &mut CudaBuffer,
        source: &CudaBuffer,
        segments: &mut dyn Iterator<Item = Segment>,
    ) -> Result<()> {
        kernels::combine(self, how, target, source, segments)
    }

    fn round(
        &self,
        target: ViewMut<CudaBuffer>,
        heads: Range<usize>,
        source: &CudaBuffer,
    ) -> Result<()> {
        kernels::round(self, target, heads, source)
    }

    fn quantize(
        &self,
        format: Quantization,
        source: View<CudaBuffer>,
        target: &mut CudaBuffer,
        row_bytes: usize,
    ) -> Result<()> {
        kernels::quantize(self, format, source, target, row_bytes)
    }

    fn forward<'a>(
        &'a self,
        params: Params<'a, CudaBuffer>,
        goal: Goal,
        outputs: Outputs<ViewMut<'a, CudaBuffer>>,
    ) -> Result<Box<dyn Kernel<CudaBuffer> + 'a>> {
        kernels::forward(self, params, goal, outputs)
    }

    fn finalize(
        &self,
        states: &CudaBuffer,
        sinks: Option<&[f32]>,
        out: ViewMut<CudaBuffer>,
        lse: ViewMut<CudaBuffer>,
    ) -> Result<()> {
        kernels::finalize(self, states, sinks, out, lse)
    }

    fn backward<'a>(
        &'a self,
        params: Params<'a, CudaBuffer>,
        upstream: Upstream<View<'a, CudaBuffer>>,
        gradients: KernelGradients<'a, CudaBuffer>,
    ) -> Result<Box<dyn Kernel<CudaBuffer> + 'a>> {
        kernels::backward(self, params, upstream, gradients)
    }
}
