use std::{fmt, sync::Arc};

use super::{call::Call, inputs::Inputs};
use crate::device::Strided;

/// What a forward pass leaves for its [backward pass](crate::Attention::backward). The engine keeps
/// nothing else, so this may be kept, moved to other memory with [`map`](Self::map), or dropped and
/// made again by repeating the forward pass with its seed.
///
/// It holds three numbers for each query, and the output in f32 if the caller's is rounded. Under
/// Ulysses it also holds the inputs as the all-to-all left them, which spares the backward pass a
/// second one.
#[derive(Clone)]
pub struct Saved<B> {
    pub(super) call: Arc<Call>,
    pub(super) number: u64,
    pub(super) softmax: Strided<B>,
    pub(super) out: Option<Strided<B>>,
    pub(super) inputs: Option<Inputs<Strided<B>>>,
}

impl<B> Saved<B> {
    /// Counts the rank's calls that wanted gradients, from 0. All ranks must run the backward passes of
    /// the same numbers in the same order.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Whether the backward pass reads the call's [inputs](crate::Backward::inputs). If not, they can
    /// be freed.
    pub fn needs_inputs(&self) -> bool {
        self.inputs.is_none()
    }

    /// The same for its [output](crate::Backward::out).
    pub fn needs_out(&self) -> bool {
        self.out.is_none()
    }

    /// Borrows each buffer.
    pub fn as_ref(&self) -> Saved<&B> {
        Saved {
            call: self.call.clone(),
            number: self.number,
            softmax: self.softmax.view::<B>(),
            out: self.out.as_ref().map(Strided::view::<B>),
            inputs: self.inputs.as_ref().map(|inputs| inputs.as_ref().map(Strided::view::<B>)),
        }
    }

    /// Replaces each buffer, as with a copy on another device or a framework's tensor.
    pub fn map<C>(self, mut change: impl FnMut(B) -> C) -> Saved<C> {
        Saved {
            call: self.call,
            number: self.number,
            softmax: self.softmax.map(&mut change),
            out: self.out.map(|out| out.map(&mut change)),
            inputs: self.inputs.map(|inputs| inputs.map(|input| input.map(&mut change))),
        }
    }
}

impl<B> fmt::Debug for Saved<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Saved(call {}, {})", self.number, self.call)
    }
}
