use std::{borrow::BorrowMut, fmt, ops::Range};

use comm_core::{ElementType, Segment};

use super::{
    kernel::Kernel,
    outputs::{Goal, KernelGradients, Outputs, Upstream},
    params::Params,
    staging::Staging,
    view::{Strided, View, ViewMut},
};
use crate::{device::Geometry, error::Result, plan::Rates, spec::Quantization};

/// What becomes of the bytes that are already in the target of [`Device::combine`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Combine {
    Replace,
    /// Both sides are f32 values.
    Add,
    /// Both sides are [running states](crate::spec::STATE_HEADER), of so many values each.
    Merge {
        columns: usize,
    },
}

/// A processor, with the stream that its work is queued on: the [`Cpu`](crate::Cpu) or a GPU.
///
/// A value is a cheap handle. Two are equal if they can use each other's memory. Every operation
/// can fail, and a failure within a call ends the job on all ranks with its cause.
///
/// The trait is sealed: its hidden methods are what the engine asks of a device.
#[expect(private_interfaces, reason = "the types that only the engine can name seal the trait")]
pub trait Device: Clone + PartialEq + fmt::Debug + Send + Sync + 'static {
    /// What a [`View`] borrows: bytes on the CPU, and a buffer on a GPU.
    type Memory: ?Sized + Sync;
    /// Memory that is owned.
    type Buffer: BorrowMut<Self::Memory> + comm_core::Memory;

    /// Its kernels read quantized rows that start at multiples of this many bytes.
    #[doc(hidden)]
    const QUANTIZED_ALIGNMENT: usize = size_of::<f32>();

    /// Whether its kernels can read and write this dtype.
    fn supports(&self, dtype: ElementType) -> bool;

    /// At least so many bytes, which may hold anything.
    fn allocate(&self, bytes: usize) -> Result<Self::Buffer>;

    /// A contiguous array, which may hold anything.
    fn array(&self, dtype: ElementType, shape: [usize; 4]) -> Result<Strided<Self::Buffer>> {
        let geometry = Geometry::contiguous(dtype, shape);
        Ok(Strided { memory: self.allocate(geometry.bytes()?)?, geometry })
    }

    /// A buffer that starts with a copy of `bytes`.
    fn upload(&self, bytes: &[u8]) -> Result<Self::Buffer>;

    /// A copy of all of `memory`, once the work that writes it is done.
    fn download(&self, memory: &Self::Memory) -> Result<Vec<u8>>;

    /// What its calls are planned with.
    #[doc(hidden)]
    fn rates(&self) -> Rates;

    /// Whether its speed in bf16 depends on the [rank's CPU](crate::Rank::cpu_rates).
    #[doc(hidden)]
    fn is_cpu(&self) -> bool {
        false
    }

    /// Where a call runs and how its blocks travel, as the end of the text that ranks compare.
    #[doc(hidden)]
    fn signature(&self) -> &'static str;

    /// Runs `work`, during which every operation joins this handle's stream.
    #[doc(hidden)]
    fn on_stream<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }

    /// Whether the buffers that blocks travel in are kept from one call to the next.
    #[doc(hidden)]
    fn keeps_buffers(&self) -> bool {
        true
    }

    /// Refuses a view of this `name` that is not within memory which this device can use.
    #[doc(hidden)]
    fn check_view(&self, name: &str, view: View<Self::Memory>) -> Result<()>;

    /// The kernels read rows of so many `columns` in place if they start at multiples of this many
    /// elements.
    #[doc(hidden)]
    fn row_alignment(&self, _columns: usize) -> usize {
        1
    }

    /// Reports what is already known to have kept `memory` from being written. It does not wait.
    #[doc(hidden)]
    fn check_written(&self, _memory: &Self::Memory) -> Result<()> {
        Ok(())
    }

    #[doc(hidden)]
    fn staging(&self) -> Box<dyn Staging<Self::Buffer>>;

    /// Zeroes the first so many bytes.
    #[doc(hidden)]
    fn clear(&self, target: &mut Self::Memory, bytes: usize) -> Result<()>;

    /// Moves `segments` of `source` to `target`, in which no two of them overlap.
    #[doc(hidden)]
    fn combine(
        &self,
        how: Combine,
        target: &mut Self::Memory,
        source: &Self::Memory,
        segments: &mut dyn Iterator<Item = Segment>,
    ) -> Result<()>;

    /// Rounds the f32 values at the start of `source` into some `heads` of `target`, which are
    /// numbered through the whole batch.
    #[doc(hidden)]
    fn round(
        &self,
        target: ViewMut<Self::Memory>,
        heads: Range<usize>,
        source: &Self::Memory,
    ) -> Result<()>;

    /// [Encodes](Quantization::encode) each row of `source`, in the order of its axes, as so many
    /// `row_bytes` from the start of `target`.
    #[doc(hidden)]
    fn quantize(
        &self,
        format: Quantization,
        source: View<Self::Memory>,
        target: &mut Self::Memory,
        row_bytes: usize,
    ) -> Result<()>;

    /// A kernel that writes the `outputs` which the `goal` needs.
    #[doc(hidden)]
    fn forward<'a>(
        &'a self,
        params: Params<'a, Self::Memory>,
        goal: Goal,
        outputs: Outputs<ViewMut<'a, Self::Memory>>,
    ) -> Result<Box<dyn Kernel<Self::Memory> + 'a>>;

    /// Writes the output and the log-sum-exp, from each query's running state over all the keys and a
    /// sink for each head.
    #[doc(hidden)]
    fn finalize(
        &self,
        states: &Self::Memory,
        sinks: Option<&[f32]>,
        out: ViewMut<Self::Memory>,
        lse: ViewMut<Self::Memory>,
    ) -> Result<()>;

    /// A kernel that writes `gradients`, and adds to those of each block's keys and values.
    #[doc(hidden)]
    fn backward<'a>(
        &'a self,
        params: Params<'a, Self::Memory>,
        upstream: Upstream<View<'a, Self::Memory>>,
        gradients: KernelGradients<'a, Self::Memory>,
    ) -> Result<Box<dyn Kernel<Self::Memory> + 'a>>;
}
