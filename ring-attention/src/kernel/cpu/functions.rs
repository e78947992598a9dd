//! The exponential and the hyperbolic tangent, a vector at a time.

use fearless_simd::prelude::*;

/// e^x for x below 88. It is exactly 0 below -87, -inf included, and NaN for NaN.
///
/// Scores stay in natural units until here, so that no finite one overflows on its way to base 2.
#[inline(always)]
pub(super) fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    use std::f32::consts::LOG2_E;
    /// Adding it rounds to a whole number, and leaves that plus the exponent bias in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    /// Minimax for (2^f - 1) / f on [-1/2, 1/2], highest power first. 2^f is within 1e-7.
    #[allow(clippy::approx_constant)]
    const SERIES: [f32; 5] =
        [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147];

    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let fraction = x.mul_sub(LOG2_E, rounded - ROUNDER);
    let mut series = S::f32s::splat(simd, SERIES[0]);
    for coefficient in [SERIES[1], SERIES[2], SERIES[3], SERIES[4], 1.0] {
        series = series.mul_add(fraction, coefficient);
    }
    let power = series * S::f32s::from_bits(rounded.to_bits() << 23);
    x.simd_lt(-87.0).select(S::f32s::splat(simd, 0.0), power)
}

/// tanh(x), accurate relative to its own size, so that a large cap does not magnify its error.
#[inline(always)]
pub(super) fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let (size, square) = (x.abs(), x * x);
    let mut series = S::f32s::splat(simd, 62.0 / 2835.0);
    for coefficient in [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = series.mul_add(square, coefficient);
    }
    let (decay, one) = (exp(simd, size * -2.0), S::f32s::splat(simd, 1.0));
    size.simd_lt(0.25).select(series * x, ((one - decay) / (one + decay)).copysign(x))
}

#[cfg(test)]
mod tests {
    use super::{
        super::isa::{Isa, Vectorised},
        *,
    };

    struct Exp(f32);

    impl Vectorised for Exp {
        type Output = f32;

        #[inline(always)]
        fn run<S: Simd, const ROWS: usize>(self, simd: S) -> f32 {
            exp(simd, S::f32s::splat(simd, self.0))[0]
        }
    }

    struct Tanh(f32);

    impl Vectorised for Tanh {
        type Output = f32;

        #[inline(always)]
        fn run<S: Simd, const ROWS: usize>(self, simd: S) -> f32 {
            tanh(simd, S::f32s::splat(simd, self.0))[0]
        }
    }

    #[test]
    fn the_tangent_is_accurate_at_every_size() {
        for isa in Isa::available() {
            for x in (-20_000..4000).map(|step| (-1.001f32).powi(step)) {
                let error = (f64::from(isa.run(Tanh(x))) / f64::from(x).tanh() - 1.0).abs();
                assert!(error < 6e-7, "{isa:?}: tanh({x}) is off by {error}");
            }
            assert_eq!(
                [0.0, f32::MAX, f32::NEG_INFINITY].map(|x| isa.run(Tanh(x))),
                [0.0, 1.0, -1.0]
            );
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
