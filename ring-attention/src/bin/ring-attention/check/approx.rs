//! Numbers in f64 that carry how far f32 arithmetic may stray from them.

use std::ops::{Add, AddAssign, Mul, Neg, Sub};

use crate::array::Scalar;

pub(super) const EPSILON: f64 = f32::EPSILON as f64;

/// Any number below this may be flushed to zero. It is above the smallest normal f32, because a kernel
/// scales its weights down so that their sum cannot overflow.
pub(super) const TINY: f64 = 8192.0 * f32::MIN_POSITIVE as f64;

/// The relative error of a weight that is one of so many terms in an f32 sum.
pub(super) fn summing(terms: usize) -> f64 {
    EPSILON * (64.0 + (terms as f64).sqrt())
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Approx {
    pub(super) value: f64,
    /// The largest error that rounding explains.
    pub(super) slack: f64,
}

impl Approx {
    pub(super) fn exact(value: f64) -> Self {
        Self { value, slack: 0.0 }
    }

    /// A value that is known to lie between `low` and `high`.
    pub(super) fn between(low: f64, value: f64, high: f64) -> Self {
        Self { value, slack: (high - value).max(value - low) }
    }

    /// The error of a dot product goes by the sizes of its terms, however much they cancel.
    pub(super) fn dot(a: &[f64], b: &[f64]) -> Self {
        let terms = a.len() as f64;
        let (mut value, mut size, mut exposed) = (0.0, 0.0, terms);
        for (a, b) in a.iter().zip(b) {
            value += a * b;
            size += (a * b).abs();
            // If one factor is flushed, the other magnifies the loss.
            exposed += a.abs() + b.abs();
        }
        Self { value, slack: EPSILON * (4.0 + terms / 16.0) * size + TINY * exposed }
    }

    /// After a step with this relative error, whose result may also be flushed to zero.
    pub(super) fn widened(self, relative: f64) -> Self {
        Self { slack: self.slack + relative * (self.value.abs() + self.slack) + TINY, ..self }
    }

    /// After a step whose result may be flushed to zero.
    pub(super) fn flushed(self) -> Self {
        self.widened(0.0)
    }

    pub(super) fn rounded_to(self, dtype: Scalar) -> Self {
        Self { slack: self.slack + dtype.rounding(self.value.abs() + self.slack), ..self }
    }

    /// Adds this multiple of `row` to `sums`.
    pub(super) fn accumulate(self, row: &[f64], sums: &mut [Self]) {
        let flushing = TINY * (1.0 + self.value.abs());
        for (sum, x) in sums.iter_mut().zip(row) {
            sum.value += self.value * x;
            sum.slack += self.slack * x.abs() + flushing;
        }
    }
}

impl Add for Approx {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { value: self.value + other.value, slack: self.slack + other.slack }
    }
}

impl AddAssign for Approx {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Neg for Approx {
    type Output = Self;

    fn neg(self) -> Self {
        Self { value: -self.value, ..self }
    }
}

impl Sub for Approx {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + -other
    }
}

impl Mul for Approx {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let slack = self.slack * (other.value.abs() + other.slack) + other.slack * self.value.abs();
        Self { value: self.value * other.value, slack }
    }
}

impl Mul<f64> for Approx {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self { value: self.value * factor, slack: self.slack * factor.abs() }
    }
}
