use std::ops::Range;

use crate::{CommResult, Element};

/// How values are combined. A NaN on any rank gives NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Integers wrap. Floats are rounded to their own type after each addition.
    Sum,
    /// Integers wrap. Floats are rounded to their own type after each multiplication.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// For integers, the exact mean, rounded toward zero. 16-bit floats are summed as `f32`.
    Mean,
}

/// A way to reduce a buffer over the ranks, for any type of element.
pub(super) trait Reducer {
    /// Reduces `values`, in which each of the caller's values takes `limbs` numbers. That is more
    /// than 1 only for the mean of 64-bit integers. Returns the range of the caller's values that
    /// holds a result on this rank.
    fn run<T: Element>(
        &mut self,
        values: &mut [T],
        limbs: usize,
        reduction: Reduction,
    ) -> CommResult<Range<usize>>;
}

impl Reduction {
    /// Combines each of `others` into the value at its place. A mean is left as a sum.
    pub(super) fn combine<T: Element>(self, values: &mut [T], others: &[T]) {
        fn each<T: Copy>(values: &mut [T], others: &[T], join: impl Fn(T, T) -> T) {
            values.iter_mut().zip(others).for_each(|(value, &other)| *value = join(*value, other));
        }
        let is_nan = |a: T| a.partial_cmp(&a).is_none();
        match self {
            Self::Sum | Self::Mean => each(values, others, T::plus),
            Self::Product => each(values, others, T::times),
            Self::Min => each(values, others, |a, b| if a <= b || is_nan(a) { a } else { b }),
            Self::Max => each(values, others, |a, b| if a >= b || is_nan(a) { a } else { b }),
        }
    }

    /// Has `reducer` reduce `values` over so many `ranks`.
    pub(super) fn apply<T: Element>(
        self,
        values: &mut [T],
        ranks: usize,
        reducer: &mut impl Reducer,
    ) -> CommResult<()> {
        if self != Self::Mean {
            return reducer.run(values, 1, self).map(drop);
        }
        if T::TYPE == T::Wide::TYPE && T::LIMBS == 1 {
            let result = reducer.run(values, 1, self)?;
            values[result].iter_mut().for_each(|sum| *sum = T::mean(&sum.widen(), ranks));
            return Ok(());
        }
        let limbs = |value: &T| value.widen().into_iter().take(T::LIMBS);
        let mut sums: Vec<_> = values.iter().flat_map(limbs).collect();
        for index in reducer.run(&mut sums, T::LIMBS, self)? {
            values[index] = T::mean(&sums[index * T::LIMBS..][..T::LIMBS], ranks);
        }
        Ok(())
    }
}
