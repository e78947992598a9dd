//! The arrays that a call reads.

use comm_core::segments;

use crate::{
    device::{Combine, Device, Strided, View, ViewMut},
    error::Result,
};

/// The inputs of a call, as [`View`]s or as whatever holds them. Each has this rank's tokens only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inputs<T> {
    /// `[batch, heads, queries, head size]`, in f32, f16 or bf16.
    pub q: T,
    /// `[batch, K/V heads, keys, head size]`, in the dtype of q.
    pub k: T,
    /// `[batch, K/V heads, keys, value size]`, in the dtype of q.
    pub v: T,
    /// Added to the scores: `[batch, heads, this rank's queries, all keys]`, where any axis may be 1, in
    /// f32, f16 or bf16. An element of -inf hides its key.
    pub bias: Option<T>,
    /// Shaped like a bias, in bools. False hides the key.
    pub visible: Option<T>,
}

impl<T> Inputs<T> {
    /// With no bias and no dense mask.
    pub fn new(q: T, k: T, v: T) -> Self {
        Self { q, k, v, bias: None, visible: None }
    }

    /// Borrows each.
    pub fn as_ref(&self) -> Inputs<&T> {
        let Self { q, k, v, bias, visible } = self;
        Inputs { q, k, v, bias: bias.as_ref(), visible: visible.as_ref() }
    }

    /// Changes each.
    pub fn map<U>(self, mut change: impl FnMut(T) -> U) -> Inputs<U> {
        let [q, k, v] = [self.q, self.k, self.v].map(&mut change);
        Inputs { q, k, v, bias: self.bias.map(&mut change), visible: self.visible.map(change) }
    }

    /// Changes each, given its name, and stops at the first error.
    pub fn try_map<U>(self, mut change: impl FnMut(&str, T) -> Result<U>) -> Result<Inputs<U>> {
        Ok(Inputs {
            q: change("q", self.q)?,
            k: change("k", self.k)?,
            v: change("v", self.v)?,
            bias: self.bias.map(|bias| change("bias", bias)).transpose()?,
            visible: self.visible.map(|visible| change("visible", visible)).transpose()?,
        })
    }
}

/// An array that kernels can read: the caller's own, or else one that the engine has made.
pub(super) enum Readable<'a, D: Device> {
    InPlace(View<'a, D::Memory>),
    Owned(Strided<D::Buffer>),
}

impl<'a, D: Device> Readable<'a, D> {
    /// Copies rows that are not [aligned](Device::row_alignment) for the device.
    pub(super) fn rows(device: &D, view: View<'a, D::Memory>) -> Result<Self> {
        let geometry = view.geometry;
        if geometry.is_aligned(device.row_alignment(geometry.shape[3])) {
            return Ok(Self::InPlace(view));
        }
        let mut aligned = device.array(geometry.dtype, geometry.shape)?;
        copy(device, view, aligned.view_mut())?;
        Ok(Self::Owned(aligned))
    }

    /// Those of a call. A bias and a dense mask are read an element at a time, wherever they lie.
    pub(super) fn inputs(device: &D, inputs: Inputs<View<'a, D::Memory>>) -> Result<Inputs<Self>> {
        let [q, k, v] = [inputs.q, inputs.k, inputs.v].map(|view| Self::rows(device, view));
        let (bias, visible) = (inputs.bias.map(Self::InPlace), inputs.visible.map(Self::InPlace));
        Ok(Inputs { q: q?, k: k?, v: v?, bias, visible })
    }

    pub(super) fn view(&self) -> View<'_, D::Memory> {
        match self {
            Self::InPlace(view) => *view,
            Self::Owned(array) => array.view(),
        }
    }
}

/// Between two arrays of one dtype and shape.
pub(super) fn copy<D: Device>(
    device: &D,
    from: View<D::Memory>,
    to: ViewMut<D::Memory>,
) -> Result<()> {
    let all = &mut segments(from.geometry.all_spans(), to.geometry.all_spans());
    device.combine(Combine::Replace, to.memory, from.memory, all)
}
