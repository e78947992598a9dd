//! AVX2, NEON and plain Rust, from `fearless_simd`.

use fearless_simd::{Select, SimdBase, SimdFloat};

impl<S: fearless_simd::Simd> super::traits::Simd for S {
    type Vector = S::f32s;
    type Base = S;
    const LEN: usize = <S::f32s as SimdBase<S>>::LEN;

    #[inline(always)]
    fn base(self) -> S {
        self
    }

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        fearless_simd::Simd::vectorize(self, work)
    }
}

impl<S, V> super::traits::Vector<S> for V
where
    S: fearless_simd::Simd,
    V: SimdFloat<S, Element = f32>,
{
    #[inline(always)]
    fn splat(simd: S, value: f32) -> Self {
        SimdBase::splat(simd, value)
    }

    #[inline(always)]
    fn from_slice(simd: S, values: &[f32]) -> Self {
        SimdBase::from_slice(simd, values)
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn from_f16(simd: S, values: &[half::f16]) -> Option<Self> {
        fearless_simd::kernel!(
            #[inline(always)]
            fn widen(avx2: Avx2, eight: [half::f16; 8]) -> [f32; 8] {
                bytemuck::cast(std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(eight)))
            }
        );
        let wide = widen(simd.level().as_avx2()?, values.try_into().ok()?);
        Some(SimdBase::from_slice(simd, &wide))
    }

    #[inline(always)]
    fn store_slice(self, values: &mut [f32]) {
        SimdBase::store_slice(&self, values);
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        SimdFloat::mul_add(self, factor, term)
    }

    #[inline(always)]
    fn mul_sub(self, factor: Self, term: Self) -> Self {
        SimdFloat::mul_sub(self, factor, term)
    }

    // With the operands in this order a NaN stays on x86 and on Arm, but not in plain Rust.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        match self.token().level().is_fallback() {
            true => other.simd_lt(self).select(self, other),
            false => SimdBase::max(self, other),
        }
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        match self.token().level().is_fallback() {
            true => other.simd_gt(self).select(self, other),
            false => SimdBase::min(self, other),
        }
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        V::from_bits(self.to_bits() << 23)
    }

    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        SimdBase::reduce_sum(self)
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> (Self, Self) {
        SimdBase::interleave(self, other)
    }
}
