//! Where the elements of a `[batch, heads, tokens, columns]` array lie in its memory.

use std::ops::Range;

use comm_core::ElementType;

use crate::{
    error::{Error, Result, require},
    spec::RowType,
};

/// The most elements in an array. With strides of 0, its memory alone would not bound them.
const MAX_ELEMENTS: usize = usize::MAX >> 8;

/// The elements of a row are neighbours. All else is counted in elements too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) dtype: ElementType,
    pub(crate) shape: [usize; 4],
    /// From one batch entry to the next, one head to the next, and one token to the next. It is 0 on an
    /// axis of length 1, so that such an axis broadcasts.
    pub(crate) strides: [usize; 3],
    pub(crate) offset: usize,
}

impl Geometry {
    pub(crate) fn contiguous(dtype: ElementType, shape: [usize; 4]) -> Self {
        let [_, heads, tokens, columns] = shape;
        let head = tokens.saturating_mul(columns);
        let unset = Self { dtype, shape, strides: [0; 3], offset: 0 };
        unset.with_strides([heads.saturating_mul(head), head, columns])
    }

    pub(crate) fn with_strides(self, strides: [usize; 3]) -> Self {
        let stride = |axis: usize| if self.shape[axis] > 1 { strides[axis] } else { 0 };
        Self { strides: std::array::from_fn(stride), ..self }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub(crate) fn row_type(&self) -> RowType {
        RowType { dtype: self.dtype, columns: self.shape[3] }
    }

    /// The bytes of its elements, if there are not more than [`check`](Self::check) allows.
    pub(crate) fn bytes(&self) -> Result<usize> {
        let elements = self.shape.iter().try_fold(1usize, |all, &axis| all.checked_mul(axis));
        let elements = if self.is_empty() { Some(0) } else { elements };
        let too_many =
            || Error::Exhausted(format!("there is no memory for {:?} elements", self.shape));
        Ok(elements.filter(|&all| all <= MAX_ELEMENTS).ok_or_else(too_many)? * self.dtype.size())
    }

    /// The first element of the row at `[entry, head, token]`.
    #[inline(always)]
    pub(crate) fn start(&self, index: [usize; 3]) -> usize {
        let [entries, heads, tokens] = self.strides;
        self.offset + index[0] * entries + index[1] * heads + index[2] * tokens
    }

    /// The same for a head that is numbered through the whole batch.
    #[inline(always)]
    pub(crate) fn start_in_head(&self, head: usize, token: usize) -> usize {
        self.start([head / self.shape[1], head % self.shape[1], token])
    }

    /// The bytes of some `tokens` of a head that is numbered through the whole batch: one span if they
    /// are neighbours, and else one for each.
    pub(crate) fn spans(
        &self,
        head: usize,
        tokens: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let (columns, stride, size) = (self.shape[3], self.strides[2], self.dtype.size());
        let together = if stride == columns { tokens.len().max(1) } else { 1 };
        let first = self.start_in_head(head, 0);
        tokens.step_by(together).map(move |token| {
            let start = first + token * stride;
            start * size..(start + together * columns) * size
        })
    }

    /// The bytes of all its rows, in order. A contiguous array is one span.
    pub(crate) fn all_spans(mut self) -> impl Iterator<Item = Range<usize>> {
        let [batch, heads, tokens, columns] = self.shape;
        let follows = |axis: usize, step| self.shape[axis] == 1 || self.strides[axis] == step;
        if !self.is_empty()
            && follows(2, columns)
            && follows(1, tokens * columns)
            && follows(0, heads * tokens * columns)
        {
            (self.shape, self.strides[2]) = ([1, 1, batch * heads * tokens, columns], columns);
        }
        let heads = if self.is_empty() { 0 } else { self.shape[0] * self.shape[1] };
        (0..heads).flat_map(move |head| self.spans(head, 0..self.shape[2]))
    }

    /// Whether every row starts at a multiple of so many elements.
    pub(crate) fn is_aligned(&self, elements: usize) -> bool {
        self.strides.iter().chain([&self.offset]).all(|at| at.is_multiple_of(elements))
    }

    /// Refuses an array of this `name` that reaches past the `size` bytes of its memory.
    pub(crate) fn check(&self, name: &str, size: usize) -> Result<()> {
        let Self { dtype, shape, strides, offset } = *self;
        self.bytes()?;
        let last = |axis: usize| (shape[axis] as u128 - 1) * strides[axis] as u128;
        let end = || offset as u128 + last(0) + last(1) + last(2) + shape[3] as u128;
        let held = size / dtype.size();
        require!(
            self.is_empty() || end() <= held as u128,
            "{name} has shape {shape:?} with strides {strides:?} from element {offset}, which takes \
             {} elements of {dtype}, but its memory has {held}",
            end()
        );
        Ok(())
    }

    /// Whether no two of its rows share an element, which is so if each axis steps over all those that
    /// have smaller strides. It must have passed [`check`](Self::check).
    pub(crate) fn is_disjoint(&self) -> bool {
        let mut axes = [0, 1, 2];
        axes.sort_by_key(|&axis| self.strides[axis]);
        let mut extent = self.shape[3];
        self.is_empty()
            || axes.into_iter().filter(|&axis| self.shape[axis] > 1).all(|axis| {
                let steps_over = self.strides[axis] >= extent;
                extent += (self.shape[axis] - 1) * self.strides[axis];
                steps_over
            })
    }
}
