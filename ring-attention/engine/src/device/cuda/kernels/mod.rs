//! The kernels for compute capability 8.0 and later.

use std::ops::Range;

use comm_core::Segment;

use super::{Cuda, CudaBuffer};
use crate::{
    device::{Combine, Goal, Kernel, KernelGradients, Outputs, Params, Upstream, View, ViewMut},
    error::{Error, Result},
};

fn missing<T>() -> Result<T> {
    Err(Error::Unsupported("this build has no CUDA kernel for the call".into()))
}

pub(super) fn row_alignment(_columns: usize) -> usize {
    1
}

pub(super) fn combine(
    cuda: &Cuda,
    how: Combine,
    target: &mut CudaBuffer,
    source: &CudaBuffer,
    segments: &mut dyn Iterator<Item = Segment>,
) -> Result<()> {
    if how != Combine::Replace {
        return missing();
    }
    for segment in segments {
        cuda.copy(target, source, segment)?;
    }
    Ok(())
}

pub(super) fn round(
    _cuda: &Cuda,
    _target: ViewMut<CudaBuffer>,
    _heads: Range<usize>,
    _source: &CudaBuffer,
) -> Result<()> {
    missing()
}

pub(super) fn forward<'a>(
    _cuda: &'a Cuda,
    _params: Params<'a, CudaBuffer>,
    _goal: Goal,
    _outputs: Outputs<ViewMut<'a, CudaBuffer>>,
) -> Result<Box<dyn Kernel<CudaBuffer> + 'a>> {
    missing()
}

pub(super) fn finalize(
    _cuda: &Cuda,
    _states: &CudaBuffer,
    _sinks: Option<&[f32]>,
    _out: ViewMut<CudaBuffer>,
    _lse: ViewMut<CudaBuffer>,
) -> Result<()> {
    missing()
}

pub(super) fn backward<'a>(
    _cuda: &'a Cuda,
    _params: Params<'a, CudaBuffer>,
    _upstream: Upstream<View<'a, CudaBuffer>>,
    _gradients: KernelGradients<'a, CudaBuffer>,
) -> Result<Box<dyn Kernel<CudaBuffer> + 'a>> {
    missing()
}
