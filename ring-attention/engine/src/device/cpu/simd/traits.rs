//! What the kernel asks of an instruction set and of its vectors.

use std::ops::{Add, Div, Mul, Sub};

use half::f16;

/// Lanes in the widest vector.
pub(crate) const MAX_LEN: usize = 16;

/// The proof that this machine has an instruction set.
pub(crate) trait Simd: Copy {
    type Vector: Vector<Self>;
    /// The nearest level of `fearless_simd`, through which single instructions such as a prefetch
    /// are reached.
    type Base: fearless_simd::Simd;
    /// Lanes in a vector.
    const LEN: usize;

    fn base(self) -> Self::Base;

    /// Compiles `work`, and all that is inlined into it, for this instruction set.
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T;
}

/// An instruction set of [`MAX_LEN`] lanes, each of which can also hold a pair of bf16 values.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) trait PairSimd: Simd {
    /// Rounds the lanes of `first`, and then those of `second`, so that neighbours make a pair.
    fn round(self, first: Self::Vector, second: Self::Vector) -> Self::Vector;
    /// Rounds both, so that each lane's two values make its pair.
    fn round_pairs(self, low: Self::Vector, high: Self::Vector) -> Self::Vector;
    /// Adds to each lane the product of its two low halves, and that of its two high halves.
    fn add_products(
        self,
        sums: Self::Vector,
        left: Self::Vector,
        right: Self::Vector,
    ) -> Self::Vector;
}

/// A register of f32 values. Every slice that it is loaded from or stored to must have exactly
/// [`Simd::LEN`] elements.
pub(crate) trait Vector<S: Simd>:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn splat(simd: S, value: f32) -> Self;
    fn from_slice(simd: S, values: &[f32]) -> Self;
    fn store_slice(self, values: &mut [f32]);
    /// `self · factor + term`.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// `self · factor - term`.
    fn mul_sub(self, factor: Self, term: Self) -> Self;
    /// A NaN in `other` stays.
    fn max(self, other: Self) -> Self;
    /// A NaN in `other` stays.
    fn min(self, other: Self) -> Self;
    /// Moves the lowest bits of each lane into its exponent.
    fn low_bits_as_exponent(self) -> Self;
    fn reduce_sum(self) -> f32;
    /// Alternates the lanes of the two vectors, starting with the first lane of `self`. Returns the
    /// low half of the result, and then the high half.
    fn interleave(self, other: Self) -> (Self, Self);

    /// Widens `values`, if there is an instruction for that.
    #[inline(always)]
    fn from_f16(_simd: S, _values: &[f16]) -> Option<Self> {
        None
    }

    /// Computes each lane by `lane`. If that is simple, the compiler turns the loop into vector
    /// instructions.
    #[inline(always)]
    fn from_fn(simd: S, mut lane: impl FnMut(usize) -> f32) -> Self {
        let mut values = [0.0; MAX_LEN];
        for (index, value) in values[..S::LEN].iter_mut().enumerate() {
            *value = lane(index);
        }
        Self::from_slice(simd, &values[..S::LEN])
    }
}
