//! The exponential and the hyperbolic tangent.
//!
//! Each is a long chain of dependent operations. To hide their latency, the functions take several
//! vectors and do each operation on all of them.
#![allow(clippy::needless_range_loop)]

use std::f32::consts::{LN_2, LOG2_E};

use super::simd::{Simd, Vector};

/// Adding this to a small f32 rounds it to a whole number, because the sum has no bits left for a
/// fraction. The low bits of the sum then hold that number plus the exponent bias, 127.
const ROUNDER: f32 = 12_582_912.0 + 127.0;

/// The value of a polynomial at each `x`. The highest power comes first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize, const TERMS: usize>(
    simd: S,
    x: [S::Vector; N],
    coefficients: [f32; TERMS],
) -> [S::Vector; N] {
    let mut sums = [S::Vector::splat(simd, coefficients[0]); N];
    for term in 1..TERMS {
        for i in 0..N {
            sums[i] = sums[i].mul_add(x[i], S::Vector::splat(simd, coefficients[term]));
        }
    }
    sums
}

/// e^x for x below 88. It is exactly 0 from -88 down, -inf included, and NaN for NaN.
///
/// Scores stay in natural units until here, so that no finite one overflows on its way to base 2.
#[inline(always)]
pub(super) fn exp<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    scaled_exp(simd, x, 1.0)
}

/// e^x times a constant power of two, which costs nothing more and changes no digit.
#[inline(always)]
pub(super) fn scaled_exp<S: Simd, const N: usize>(
    simd: S,
    mut x: [S::Vector; N],
    factor: f32,
) -> [S::Vector; N] {
    /// Minimax for 2^f on [-1/2, 1/2], to within 1e-7.
    #[allow(clippy::approx_constant)]
    const SERIES: [f32; 6] =
        [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];

    let (log2_e, rounder) = (S::Vector::splat(simd, LOG2_E), S::Vector::splat(simd, ROUNDER));
    let mut powers = x;
    for i in 0..N {
        // At -88 the bits of the power's exponent are all 0, so the result is exactly 0.
        x[i] = S::Vector::splat(simd, -88.0).max(x[i]);
        let rounded = x[i].mul_add(log2_e, rounder);
        x[i] = x[i].mul_sub(log2_e, rounded - rounder);
        powers[i] = rounded.low_bits_as_exponent();
    }
    let mut coefficients = SERIES;
    for i in 0..SERIES.len() {
        coefficients[i] *= factor;
    }
    let series = polynomial(simd, x, coefficients);
    for i in 0..N {
        powers[i] = powers[i] * series[i];
    }
    powers
}

/// tanh(x · factor), accurate relative to its own size, so that a large cap does not magnify its
/// error.
///
/// It is m / (m + 2) with m = 2^z - 1 and z = 2 · x · factor · log₂(e). Nothing in that cancels.
#[inline(always)]
pub(super) fn tanh<S: Simd, const N: usize>(
    simd: S,
    mut x: [S::Vector; N],
    factor: f32,
) -> [S::Vector; N] {
    /// From this z on, the result is 1 in f32.
    const FLAT: f32 = 27.0;
    /// Minimax for (2^f - 1) / f on [-1/2, 1/2], to within 1.1e-8 of itself.
    const SERIES: [f32; 6] =
        [0.000_154_035_12, 0.001_339_073_6, 0.009_618_238, 0.055_503_573, 0.240_226_49, LN_2];

    let (low, high) = (S::Vector::splat(simd, -FLAT), S::Vector::splat(simd, FLAT));
    let (one, two) = (S::Vector::splat(simd, 1.0), S::Vector::splat(simd, 2.0));
    let factor = S::Vector::splat(simd, 2.0 * LOG2_E * factor);
    let (rounder, mut powers) = (S::Vector::splat(simd, ROUNDER), x);
    for i in 0..N {
        let z = high.min(low.max(x[i] * factor));
        let rounded = z + rounder;
        (x[i], powers[i]) = (z - (rounded - rounder), rounded.low_bits_as_exponent());
    }
    let series = polynomial(simd, x, SERIES);
    for i in 0..N {
        let less_one = series[i].mul_add(x[i] * powers[i], powers[i] - one);
        x[i] = less_one / (less_one + two);
    }
    x
}

#[cfg(test)]
mod tests {
    use super::{
        super::{
            isa::{Isa, Vectorised},
            simd::MAX_LEN,
        },
        *,
    };

    #[inline(always)]
    fn first<S: Simd>([vector]: [S::Vector; 1]) -> f32 {
        let mut lanes = [0.0; MAX_LEN];
        vector.store_slice(&mut lanes[..S::LEN]);
        lanes[0]
    }

    struct Exp(f32);

    impl Vectorised for Exp {
        type Output = f32;

        #[inline(always)]
        fn run<S: Simd, const ROWS: usize>(self, simd: S) -> f32 {
            first::<S>(exp(simd, [S::Vector::splat(simd, self.0)]))
        }
    }

    struct Tanh(f32);

    impl Vectorised for Tanh {
        type Output = f32;

        #[inline(always)]
        fn run<S: Simd, const ROWS: usize>(self, simd: S) -> f32 {
            first::<S>(tanh(simd, [S::Vector::splat(simd, self.0)], 1.0))
        }
    }

    #[test]
    fn the_tangent_is_accurate_at_every_size() {
        for isa in Isa::available() {
            for x in (-20_000..4000).map(|step| (-1.001f32).powi(step)) {
                let error = (f64::from(isa.run(Tanh(x))) / f64::from(x).tanh() - 1.0).abs();
                assert!(error < 4e-7, "{isa:?}: tanh({x}) is off by {error}");
            }
            assert_eq!(
                [0.0, f32::MAX, f32::NEG_INFINITY].map(|x| isa.run(Tanh(x))),
                [0.0, 1.0, -1.0]
            );
            assert!(isa.run(Tanh(f32::NAN)).is_nan());
        }
    }

    #[test]
    fn the_exponential_is_accurate_and_exact_at_its_ends() {
        for isa in Isa::available() {
            for x in (0..87_000).map(|step| step as f32 * -0.001) {
                let error = (f64::from(isa.run(Exp(x))) / f64::from(x).exp() - 1.0).abs();
                // The second term is the rounding of x · log2(e) to f32.
                assert!(error < 3e-7 + 8e-8 * f64::from(-x), "{isa:?}: e^{x} is off by {error}");
            }
            assert_eq!(isa.run(Exp(0.0)), 1.0);
            assert_eq!([-88.0, f32::MIN, f32::NEG_INFINITY].map(|x| isa.run(Exp(x))), [0.0; 3]);
            assert!(isa.run(Exp(f32::NAN)).is_nan());
        }
    }
}
