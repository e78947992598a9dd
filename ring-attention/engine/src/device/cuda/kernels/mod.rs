//! The kernels for compute capability 8.0 and later. The CUDA C++ is in `code`, and
//! docs/cuda-kernels.md explains it.

pub(super) mod arguments;
mod arrays;
mod backward;
mod forward;
mod pass;
mod prepared;
mod shapes;
pub(super) mod sources;
mod states;
pub(super) mod table;
pub(super) mod tasks;

pub(super) use arrays::{combine, quantize, round};
pub(super) use pass::{Pass, row_alignment};
pub(super) use states::finalize;

use self::{backward::BackwardKernel, forward::ForwardKernel};
use super::{Cuda, CudaBuffer, hopper::Hopper};
use crate::{
    device::{Goal, Kernel, KernelGradients, Outputs, Params, Upstream, View, ViewMut},
    error::Result,
    spec::Precision,
};

/// After the instruction that multiplies.
fn name(precision: Precision, hopper: Option<Hopper>) -> &'static str {
    match (precision, hopper) {
        (_, Some(_)) => "wgmma",
        (Precision::F32, None) => "fma",
        (_, None) => "mma",
    }
}

pub(super) fn forward<'a>(
    cuda: &'a Cuda,
    params: Params<'a, CudaBuffer>,
    goal: Goal,
    outputs: Outputs<ViewMut<'a, CudaBuffer>>,
) -> Result<Box<dyn Kernel<CudaBuffer> + 'a>> {
    Ok(Box::new(ForwardKernel::new(cuda, params, goal, outputs)?))
}

pub(super) fn backward<'a>(
    cuda: &'a Cuda,
    params: Params<'a, CudaBuffer>,
    upstream: Upstream<View<'a, CudaBuffer>>,
    gradients: KernelGradients<'a, CudaBuffer>,
) -> Result<Box<dyn Kernel<CudaBuffer> + 'a>> {
    Ok(Box::new(BackwardKernel::new(cuda, params, upstream, gradients)?))
}
