//! The device of a call: that of its first tensor.

use pyo3::prelude::*;
use ring_attention_engine::{Cpu, Device, Result, View, ViewMut};

use crate::tensor::Tensor;

/// An engine's device that can borrow PyTorch's tensors. One that lies elsewhere is refused by name.
pub(crate) trait Lender: Device {
    fn view<'a>(&self, tensor: &'a Tensor) -> Result<View<'a, Self::Memory>>;

    fn view_mut<'a>(&self, tensor: &'a mut Tensor) -> Result<ViewMut<'a, Self::Memory>>;

    /// Its bytes, if the host can read them without a wait.
    fn on_host(memory: &Self::Memory) -> Option<&[u8]>;
}

impl Lender for Cpu {
    fn view<'a>(&self, tensor: &'a Tensor) -> Result<View<'a>> {
        let memory = tensor.memory()?;
        Ok(tensor.geometry()?.map(|()| memory))
    }

    fn view_mut<'a>(&self, tensor: &'a mut Tensor) -> Result<ViewMut<'a>> {
        let (geometry, memory) = (tensor.geometry()?, tensor.memory_mut()?);
        Ok(geometry.map(|()| memory))
    }

    fn on_host(memory: &[u8]) -> Option<&[u8]> {
        Some(memory)
    }
}

/// Where a call runs, as PyTorch says while the GIL is held.
#[derive(Clone, Copy)]
pub(crate) enum Placement {
    Cpu {
        threads: usize,
    },
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::Stream),
}

impl Placement {
    /// That of a call on `tensor`, which on the CPU has so many `threads`.
    pub(crate) fn of(_py: Python, _tensor: &Tensor, threads: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &_tensor.gpu {
            return crate::cuda::Stream::current(_py, gpu.ordinal).map(Self::Cuda);
        }
        Ok(Self::Cpu { threads })
    }
}

/// Evaluates `body`, a `Result`, with `device` as a reference to the [`Lender`] of a [`Placement`]. It is
/// for use within [`Rank::run`](crate::rank::Rank::run), where all ranks come to it together.
macro_rules! on_device {
    ($rank:expr, $placement:expr, |$device:ident| $body:expr) => {
        match $placement {
            $crate::device::Placement::Cpu { threads } => {
                $rank.cpu(threads).and_then(|ref $device| $body)
            }
            #[cfg(feature = "cuda")]
            $crate::device::Placement::Cuda(stream) => {
                $rank.cuda(stream).and_then(|ref $device| $body)
            }
        }
    };
}
pub(crate) use on_device;
