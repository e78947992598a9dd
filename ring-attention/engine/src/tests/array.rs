//! Arrays in f64, and how near one must be to another.

use super::placed::{decode, encode};
use crate::ElementType;

/// What f32 arithmetic may be off by, as a share of the size of a sum.
pub(super) const TOLERANCE: f64 = 1e-5;

/// `[batch, heads, tokens, columns]` in f64.
#[derive(Clone, PartialEq)]
pub(super) struct Array {
    pub(super) shape: [usize; 4],
    pub(super) values: Vec<f64>,
}

impl std::fmt::Debug for Array {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} {:?}", self.shape, &self.values[..self.values.len().min(8)])
    }
}

impl Array {
    pub(super) fn zeros(shape: [usize; 4]) -> Self {
        Self { shape, values: vec![0.0; shape.iter().product()] }
    }

    /// One head of size 1.
    pub(super) fn column(values: &[f64]) -> Self {
        Self { shape: [1, 1, values.len(), 1], values: values.to_vec() }
    }

    /// Values from -2 to 2 that `dtype` holds exactly.
    pub(super) fn random(shape: [usize; 4], dtype: ElementType, mut seed: u64) -> Self {
        let mut array = Self::zeros(shape);
        for value in &mut array.values {
            seed = (seed ^ seed >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
            *value = f64::from((seed >> 32) as i32) / 2f64.powi(30);
        }
        array.map(|value| decode(dtype, &encode(dtype, value)))
    }

    /// The rows of these tokens.
    pub(super) fn select(&self, tokens: &[usize]) -> Self {
        let [batch, heads, _, columns] = self.shape;
        let mut part = Self::zeros([batch, heads, tokens.len(), columns]);
        for at @ [entry, head, row] in part.indices() {
            part.row_mut(at).copy_from_slice(self.row([entry, head, tokens[row]]));
        }
        part
    }

    pub(super) fn indices(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [batch, heads, tokens, _] = self.shape;
        (0..batch * heads * tokens)
            .map(move |n| [n / tokens / heads, n / tokens % heads, n % tokens])
    }

    fn span(&self, [entry, head, token]: [usize; 3]) -> std::ops::Range<usize> {
        let row = (entry * self.shape[1] + head) * self.shape[2] + token;
        row * self.shape[3]..(row + 1) * self.shape[3]
    }

    pub(super) fn row(&self, at: [usize; 3]) -> &[f64] {
        &self.values[self.span(at)]
    }

    pub(super) fn row_mut(&mut self, at: [usize; 3]) -> &mut [f64] {
        let span = self.span(at);
        &mut self.values[span]
    }

    /// The element at an index of the shape that this one broadcasts to.
    pub(super) fn offset(&self, index: [usize; 4]) -> usize {
        (0..4).fold(0, |offset, axis| offset * self.shape[axis] + index[axis] % self.shape[axis])
    }

    pub(super) fn map(mut self, change: impl Fn(f64) -> f64) -> Self {
        self.values.iter_mut().for_each(|value| *value = change(*value));
        self
    }

    pub(super) fn bits(&self) -> Vec<u64> {
        self.values.iter().map(|value| value.to_bits()).collect()
    }

    /// Asserts that each value is within f32 arithmetic and one rounding to `dtype` of `exact`.
    #[track_caller]
    pub(super) fn assert_near(&self, exact: &Self, dtype: ElementType, name: &str) {
        self.assert_near_weighted(exact, [exact; 2], [dtype, ElementType::F32], name);
    }

    /// The same for sums, whose arithmetic errs by the `sizes` of their terms, if those are larger.
    /// Where each of the `terms` has a weight that is rounded to the second dtype, that adds its error.
    #[track_caller]
    pub(super) fn assert_near_weighted(
        &self,
        exact: &Self,
        [sizes, terms]: [&Self; 2],
        dtypes: [ElementType; 2],
        name: &str,
    ) {
        assert_eq!(self.shape, exact.shape, "{name}");
        let [rounding, of_weights] = dtypes.map(|dtype| match dtype {
            ElementType::F16 => 2f64.powi(-11),
            ElementType::BF16 => 2f64.powi(-8),
            _ => 0.0,
        });
        for (index, (&got, &exact)) in self.values.iter().zip(&exact.values).enumerate() {
            let limit = TOLERANCE * sizes.values[index].abs().max(1.0)
                + rounding * exact.abs()
                + of_weights * terms.values[index].abs();
            let near = got == exact || exact.is_finite() && (got - exact).abs() <= limit;
            assert!(near, "{name}[{index}] is {got}, not {exact}");
        }
    }
}
