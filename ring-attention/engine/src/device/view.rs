use std::{
    borrow::{Borrow, BorrowMut},
    fmt,
};

use comm_core::{Element, ElementType};

use super::geometry::Geometry;

/// An array of `[batch, heads, tokens, columns]` in some memory, with any strides on its first three
/// axes. The columns of a row are neighbours.
///
/// Nothing is checked until a call is given the array. The call then refuses, by name, one that reaches
/// past its memory, and an output whose rows overlap.
///
/// ```
/// use ring_attention_engine::View;
///
/// // A fused projection gives [batch, tokens, 3, heads, head size]. These are its keys, in place.
/// let (tokens, heads, size) = (10, 4, 8);
/// let qkv = vec![0.0f32; tokens * 3 * heads * size];
/// let k = View::from_slice(&qkv, [1, heads, tokens, size])
///     .with_strides([qkv.len(), size, 3 * heads * size])
///     .with_offset(heads * size);
/// assert_eq!(k.shape(), [1, 4, 10, 8]);
/// ```
#[derive(Clone, Copy)]
pub struct Strided<R> {
    pub(crate) memory: R,
    pub(crate) geometry: Geometry,
}

/// An array that a call reads where it lies. `M` is a device's [memory](crate::Device::Memory).
pub type View<'a, M = [u8]> = Strided<&'a M>;

/// An array that a call writes. What lies between its rows is left as it is.
pub type ViewMut<'a, M = [u8]> = Strided<&'a mut M>;

impl<'a> View<'a> {
    /// A contiguous array in host memory.
    pub fn from_slice<T: Element>(values: &'a [T], shape: [usize; 4]) -> Self {
        Self::new(bytemuck::cast_slice(values), T::TYPE, shape)
    }
}

impl<'a> ViewMut<'a> {
    /// A contiguous array in host memory.
    pub fn from_slice<T: Element>(values: &'a mut [T], shape: [usize; 4]) -> Self {
        Self::new(bytemuck::cast_slice_mut(values), T::TYPE, shape)
    }
}

impl<R> Strided<R> {
    /// A contiguous array at the start of `memory`.
    pub fn new(memory: R, dtype: ElementType, shape: [usize; 4]) -> Self {
        Self { memory, geometry: Geometry::contiguous(dtype, shape) }
    }

    /// Sets the elements from one batch entry to the next, one head to the next, and one token to the
    /// next. An input may have strides of 0.
    #[must_use]
    pub fn with_strides(mut self, strides: [usize; 3]) -> Self {
        self.geometry = self.geometry.with_strides(strides);
        self
    }

    /// Sets the elements of the memory that come before the array's first.
    #[must_use]
    pub fn with_offset(mut self, offset: usize) -> Self {
        self.geometry.offset = offset;
        self
    }

    /// Swaps the second and third axes. This is how memory of `[batch, tokens, heads, columns]` is given.
    #[must_use]
    pub fn transposed(mut self) -> Self {
        self.geometry.shape.swap(1, 2);
        self.geometry.strides.swap(1, 2);
        self
    }

    /// The type of its elements.
    pub fn dtype(&self) -> ElementType {
        self.geometry.dtype
    }

    /// The lengths of its axes.
    pub fn shape(&self) -> [usize; 4] {
        self.geometry.shape
    }

    /// Those of its first three axes. One of length 1 has 0.
    pub fn strides(&self) -> [usize; 3] {
        self.geometry.strides
    }

    /// Its memory.
    pub fn into_memory(self) -> R {
        self.memory
    }

    /// The same array in other memory, such as a copy of this.
    pub fn map<T>(self, change: impl FnOnce(R) -> T) -> Strided<T> {
        Strided { memory: change(self.memory), geometry: self.geometry }
    }

    /// Lends it to be read.
    pub fn view<M: ?Sized>(&self) -> View<'_, M>
    where
        R: Borrow<M>,
    {
        Strided { memory: self.memory.borrow(), geometry: self.geometry }
    }

    /// Lends it to be written.
    pub fn view_mut<M: ?Sized>(&mut self) -> ViewMut<'_, M>
    where
        R: BorrowMut<M>,
    {
        Strided { memory: self.memory.borrow_mut(), geometry: self.geometry }
    }
}

impl<R> fmt::Debug for Strided<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Geometry { dtype, shape, strides, offset } = self.geometry;
        write!(f, "Strided({dtype} {shape:?}, strides {strides:?}, offset {offset})")
    }
}
