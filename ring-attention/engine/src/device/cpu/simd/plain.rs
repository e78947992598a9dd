//! AVX512-BF16 in plain Rust, so that the matrix units' kernels are tested on every machine.

use std::{array, ops};

use fearless_simd::Fallback;
use half::bf16;

use super::traits::{MAX_LEN, PairSimd, Simd, Vector};

#[derive(Clone, Copy)]
pub(crate) struct Plain;

#[derive(Clone, Copy)]
pub(crate) struct Values([f32; MAX_LEN]);

/// The low and the high bf16 value of a pair.
pub(crate) fn unpair(pair: f32) -> [f32; 2] {
    [pair.to_bits() << 16, pair.to_bits() & 0xffff_0000].map(f32::from_bits)
}

fn pair(values: [f32; 2]) -> f32 {
    let [low, high] = values.map(|value| u32::from(bf16::from_f32(value).to_bits()));
    f32::from_bits(low | high << 16)
}

impl Values {
    #[inline]
    fn zip(self, other: Self, lane: impl Fn(f32, f32) -> f32) -> Self {
        Self(array::from_fn(|i| lane(self.0[i], other.0[i])))
    }
}

impl Simd for Plain {
    type Vector = Values;
    type Base = Fallback;
    const LEN: usize = MAX_LEN;

    fn base(self) -> Fallback {
        Fallback::new()
    }

    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }
}

impl PairSimd for Plain {
    fn round(self, first: Values, second: Values) -> Values {
        let all = [first.0, second.0];
        Values(array::from_fn(|i| pair(all.as_flattened().as_chunks().0[i])))
    }

    fn round_pairs(self, low: Values, high: Values) -> Values {
        low.zip(high, |low, high| pair([low, high]))
    }

    fn add_products(self, sums: Values, left: Values, right: Values) -> Values {
        let products = |half: usize| left.zip(right, |a, b| unpair(a)[half] * unpair(b)[half]);
        sums + products(1) + products(0)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl ops::$name for Values {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.zip(other, ops::$name::$method)
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl Vector<Plain> for Values {
    fn splat(_: Plain, value: f32) -> Self {
        Self([value; MAX_LEN])
    }

    fn from_slice(_: Plain, values: &[f32]) -> Self {
        Self(values.try_into().unwrap())
    }

    fn store_slice(self, values: &mut [f32]) {
        values.copy_from_slice(&self.0);
    }

    fn mul_add(self, factor: Self, term: Self) -> Self {
        self * factor + term
    }

    fn mul_sub(self, factor: Self, term: Self) -> Self {
        self * factor - term
    }

    fn max(self, other: Self) -> Self {
        self.zip(other, |own, other| if own > other { own } else { other })
    }

    fn min(self, other: Self) -> Self {
        self.zip(other, |own, other| if own < other { own } else { other })
    }

    fn low_bits_as_exponent(self) -> Self {
        Self(self.0.map(|value| f32::from_bits(value.to_bits() << 23)))
    }

    fn reduce_sum(self) -> f32 {
        self.0.iter().sum()
    }

    fn interleave(self, other: Self) -> (Self, Self) {
        let half = |first: usize| Self(array::from_fn(|i| [self, other][i % 2].0[first + i / 2]));
        (half(0), half(MAX_LEN / 2))
    }
}
