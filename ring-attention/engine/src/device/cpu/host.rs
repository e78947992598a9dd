//! The CPU as a [`Device`].

use std::{
    borrow::BorrowMut,
    fmt,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use bytemuck::{cast_slice, cast_slice_mut};
use comm_core::{ElementType, Segment};

use super::{
    arithmetic::{Arithmetic, Unit},
    backward::BackwardKernel,
    buffer::HostBuffer,
    floats::{self, FloatView},
    forward::ForwardKernel,
    isa::Isa,
    merge,
    params::CpuParams,
    quantize::Quantize,
    workers::Workspace,
};
use crate::{
    device::{
        Combine, Device, Goal, Kernel, KernelGradients, Outputs, Params, Staging, Strided,
        Unstaged, Upstream, View, ViewMut,
    },
    error::{Result, collected, require},
    plan::Rates,
    spec::{Precision, Quantization},
};

const MAX_THREADS: usize = 4096;

/// A rank's compute threads, which are the device for calls on host memory. Get it from
/// [`Rank::cpu`](crate::Rank::cpu).
#[derive(Clone)]
pub struct Cpu {
    pub(crate) kernels: Kernels,
    threads: usize,
    workspace: Arc<Mutex<Workspace>>,
}

/// What a [`Cpu`] chooses from, for each call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernels {
    pub(crate) isa: Isa,
    pub(crate) unit: UnitChoice,
    /// Without the decode kernel, the general one takes even the smallest jobs.
    pub(crate) has_decode: bool,
    /// Whether that may multiply int8 rows in integers.
    pub(crate) has_integers: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum UnitChoice {
    /// It is looked for at the first call in bf16, because AMX changes the process.
    Best,
    Fixed(Option<Unit>),
}

impl Kernels {
    pub(crate) fn new(f32_products: bool) -> Self {
        let unit = if f32_products { UnitChoice::Fixed(None) } else { UnitChoice::Best };
        Self { isa: Isa::best(), unit, has_decode: true, has_integers: !f32_products }
    }

    pub(super) fn arithmetic(self, precision: Precision) -> Arithmetic {
        let unit = match self.unit {
            _ if precision != Precision::BF16 => None,
            UnitChoice::Best => Unit::best(),
            UnitChoice::Fixed(unit) => unit,
        };
        unit.map_or(Arithmetic::Widened(self.isa), Arithmetic::Rounded)
    }
}

impl Cpu {
    /// The same with another number of threads, from 1 to 4,096. Any call may take any `Cpu`.
    pub fn with_threads(&self, threads: usize) -> Result<Self> {
        Self::check_threads(threads)?;
        Self::new(self.kernels, threads)
    }

    pub(crate) fn check_threads(threads: usize) -> Result<()> {
        require!(
            (1..=MAX_THREADS).contains(&threads),
            "threads is {threads}, not 1 to {MAX_THREADS}"
        );
        Ok(())
    }

    pub(crate) fn new(kernels: Kernels, threads: usize) -> Result<Self> {
        Ok(Self { kernels, threads, workspace: Arc::new(Mutex::new(Workspace::new(threads)?)) })
    }

    /// Its vector instructions: `avx512`, `avx2`, `neon` or `scalar`. A call in bf16 may use
    /// [a matrix unit](crate::Outcome::kernel) too.
    pub fn kernel(&self) -> &'static str {
        self.kernels.isa.name()
    }

    /// How many threads compute.
    pub fn threads(&self) -> usize {
        self.threads
    }

    pub(crate) fn bf16_speedup(&self) -> f64 {
        self.kernels.arithmetic(Precision::BF16).speedup()
    }

    fn workspace(&self) -> MutexGuard<'_, Workspace> {
        self.workspace.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Any two are equal, because each can use the other's memory.
impl PartialEq for Cpu {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the CPU")
    }
}

#[expect(private_interfaces, reason = "the trait is sealed by these types")]
impl Device for Cpu {
    type Memory = [u8];
    type Buffer = HostBuffer;

    fn supports(&self, dtype: ElementType) -> bool {
        use ElementType::{BF16, Bool, BoolU8, F16, F32, U8};
        matches!(dtype, F32 | F16 | BF16 | Bool | BoolU8 | U8)
    }

    fn allocate(&self, bytes: usize) -> Result<HostBuffer> {
        HostBuffer::zeroed(bytes)
    }

    fn upload(&self, bytes: &[u8]) -> Result<HostBuffer> {
        let mut buffer = self.allocate(bytes.len())?;
        BorrowMut::<[u8]>::borrow_mut(&mut buffer)[..bytes.len()].copy_from_slice(bytes);
        Ok(buffer)
    }

    fn download(&self, memory: &[u8]) -> Result<Vec<u8>> {
        collected(memory.len(), memory.iter().copied())
    }

    fn rates(&self) -> Rates {
        Rates::CPU
    }

    fn is_cpu(&self) -> bool {
        true
    }

    fn signature(&self) -> &'static str {
        ""
    }

    fn check_view(&self, name: &str, view: View) -> Result<()> {
        let Strided { memory, geometry } = view;
        require!(
            geometry.is_empty() || memory.as_ptr().addr().is_multiple_of(geometry.dtype.size()),
            "the memory of {name} is not aligned for {}",
            geometry.dtype
        );
        geometry.check(name, memory.len())
    }

    fn staging(&self) -> Box<dyn Staging<HostBuffer>> {
        Box::new(Unstaged)
    }

    fn clear(&self, target: &mut [u8], bytes: usize) -> Result<()> {
        target[..bytes].fill(0);
        Ok(())
    }

    fn combine(
        &self,
        how: Combine,
        target: &mut [u8],
        source: &[u8],
        segments: &mut dyn Iterator<Item = Segment>,
    ) -> Result<()> {
        for Segment { from, to, len } in segments {
            let (target, source) = (&mut target[to..][..len], &source[from..][..len]);
            match how {
                Combine::Replace => target.copy_from_slice(source),
                Combine::Add => {
                    let (sums, terms): (&mut [f32], &[f32]) =
                        (cast_slice_mut(target), cast_slice(source));
                    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
                }
                Combine::Merge { columns } => {
                    let states = cast_slice_mut(target).chunks_exact_mut(columns);
                    let others = cast_slice(source).chunks_exact(columns);
                    states.zip(others).for_each(|(own, other)| merge::merge(own, other));
                }
            }
        }
        Ok(())
    }

    fn round(&self, target: ViewMut, heads: Range<usize>, source: &[u8]) -> Result<()> {
        let Strided { memory, geometry } = target;
        let (precision, mut rest) = (Precision::of("a gradient", geometry.dtype)?, source);
        for span in heads.flat_map(|head| geometry.spans(head, 0..geometry.shape[2])) {
            let values;
            (values, rest) = rest.split_at(span.len() / geometry.dtype.size() * size_of::<f32>());
            floats::narrow(cast_slice(values), precision, &mut memory[span]);
        }
        Ok(())
    }

    fn quantize(
        &self,
        format: Quantization,
        source: View,
        target: &mut [u8],
        row_bytes: usize,
    ) -> Result<()> {
        self.kernels.isa.run(Quantize {
            format,
            source: FloatView::new(source)?,
            target,
            row_bytes,
        });
        Ok(())
    }

    fn forward<'a>(
        &'a self,
        params: Params<'a, [u8]>,
        goal: Goal,
        outputs: Outputs<ViewMut<'a>>,
    ) -> Result<Box<dyn Kernel<[u8]> + 'a>> {
        Ok(Box::new(ForwardKernel::new(self.workspace(), self.kernels, params, goal, outputs)?))
    }

    fn finalize(
        &self,
        states: &[u8],
        sinks: Option<&[f32]>,
        out: ViewMut,
        lse: ViewMut,
    ) -> Result<()> {
        merge::finalize(states, sinks, out, lse)
    }

    fn backward<'a>(
        &'a self,
        params: Params<'a, [u8]>,
        upstream: Upstream<View<'a>>,
        gradients: KernelGradients<'a, [u8]>,
    ) -> Result<Box<dyn Kernel<[u8]> + 'a>> {
        let arithmetic = self.kernels.arithmetic(params.precision);
        let params = CpuParams::new(params, arithmetic)?;
        Ok(Box::new(BackwardKernel::new(self.workspace(), params, upstream, gradients)?))
    }
}
