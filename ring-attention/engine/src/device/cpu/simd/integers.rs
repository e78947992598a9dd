//! Products of 16-bit integers, summed in 32 bits: on AVX2, and on AVX-512 with VNNI.
#![allow(unsafe_code)]

use std::{arch::x86_64::*, mem::transmute};

use bytemuck::Pod;
use fearless_simd::Avx2;

use super::{avx512::Avx512, traits::Simd};

/// The proof that this machine has the instructions. A lane holds a pair of 16-bit integers, or a sum.
pub(crate) trait IntegerSimd: Copy {
    type Register: Copy;
    /// Two int8 codes for each lane.
    type Codes: Pod;
    /// A register's bits in memory.
    type Lanes: Pod;
    /// Lanes in a register.
    const LANES: usize;

    fn detect(avx2: Avx2) -> Option<Self>;

    fn avx2(self) -> Avx2;

    /// Compiles `work` for these instructions, as a function of its own.
    fn apart<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat(self, lane: i32) -> Self::Register;

    fn load(self, lanes: Self::Lanes) -> Self::Register;

    fn widen(self, codes: Self::Codes) -> Self::Register;

    /// Pairs each integer of `one` with that of `other`, in an order that [`in_order`](Self::in_order) undoes.
    fn pair(self, one: Self::Register, other: Self::Register) -> [Self::Register; 2];

    fn in_order(self, sums: [Self::Register; 2]) -> [Self::Register; 2];

    /// Adds to each lane the product of its two low halves, and that of its two high halves.
    fn add_products(
        self,
        sums: Self::Register,
        left: Self::Register,
        right: Self::Register,
    ) -> Self::Register;

    /// The total of each register's lanes, times its unit and the `scale`. Four lanes are added as integers.
    fn totals(self, sums: [Self::Register; 4], units: [f32; 4], scale: f32) -> [f32; 4];

    /// `means · keep + sums · take`, in f32.
    fn blend(self, means: Self::Lanes, sums: Self::Register, keep: f32, take: f32) -> Self::Lanes;
}

/// Calls intrinsics in a method of an [`IntegerSimd`].
macro_rules! proven {
    ($intrinsics:expr) => {
        // SAFETY: `self` proves that the machine has these instructions. They touch no memory, and any bits
        // are a register or an array of numbers.
        unsafe { $intrinsics }
    };
}

impl IntegerSimd for Avx2 {
    type Register = __m256i;
    type Codes = [i8; 16];
    type Lanes = [f32; 8];
    const LANES: usize = 8;

    #[inline(always)]
    fn detect(avx2: Avx2) -> Option<Self> {
        Some(avx2)
    }

    #[inline(always)]
    fn avx2(self) -> Avx2 {
        self
    }

    #[inline(never)]
    fn apart<T>(self, work: impl FnOnce() -> T) -> T {
        Simd::vectorize(self, work)
    }

    #[inline(always)]
    fn splat(self, lane: i32) -> __m256i {
        proven!(_mm256_set1_epi32(lane))
    }

    #[inline(always)]
    fn load(self, lanes: [f32; 8]) -> __m256i {
        proven!(transmute::<[f32; 8], __m256i>(lanes))
    }

    #[inline(always)]
    fn widen(self, codes: [i8; 16]) -> __m256i {
        proven!(_mm256_cvtepi8_epi16(bytemuck::cast(codes)))
    }

    #[inline(always)]
    fn pair(self, one: __m256i, other: __m256i) -> [__m256i; 2] {
        proven!([_mm256_unpacklo_epi16(one, other), _mm256_unpackhi_epi16(one, other)])
    }

    #[inline(always)]
    fn in_order(self, [low, high]: [__m256i; 2]) -> [__m256i; 2] {
        proven!([
            _mm256_permute2x128_si256::<0x20>(low, high),
            _mm256_permute2x128_si256::<0x31>(low, high)
        ])
    }

    #[inline(always)]
    fn add_products(self, sums: __m256i, left: __m256i, right: __m256i) -> __m256i {
        proven!(_mm256_add_epi32(sums, _mm256_madd_epi16(left, right)))
    }

    #[inline(always)]
    fn totals(self, [a, b, c, d]: [__m256i; 4], units: [f32; 4], scale: f32) -> [f32; 4] {
        proven!({
            let ab = _mm256_add_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let cd = _mm256_add_epi32(_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            let all =
                _mm256_add_epi32(_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd));
            add_halves(self, _mm256_cvtepi32_ps(all), units, scale)
        })
    }

    #[inline(always)]
    fn blend(self, means: [f32; 8], sums: __m256i, keep: f32, take: f32) -> [f32; 8] {
        proven!({
            let kept = _mm256_mul_ps(transmute::<[f32; 8], __m256>(means), _mm256_set1_ps(keep));
            let blended = _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums), _mm256_set1_ps(take), kept);
            transmute::<__m256, [f32; 8]>(blended)
        })
    }
}

fearless_simd::kernel!(
    #[inline(always)]
    fn add_halves(avx2: Avx2, halves: __m256, units: [f32; 4], scale: f32) -> [f32; 4] {
        let totals = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves));
        bytemuck::cast(_mm_mul_ps(_mm_mul_ps(totals, bytemuck::cast(units)), _mm_set1_ps(scale)))
    }
);

/// AVX-512 with the instruction that multiplies and adds at once, as from Cascade Lake and Zen 4 on.
#[derive(Clone, Copy)]
pub(crate) struct Vnni(Avx2);

impl IntegerSimd for Vnni {
    type Register = __m512i;
    type Codes = [i8; 32];
    type Lanes = [f32; 16];
    const LANES: usize = 16;

    fn detect(avx2: Avx2) -> Option<Self> {
        let present = Avx512::<false>::detect().is_some() && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(avx2))
    }

    #[inline(always)]
    fn avx2(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn apart<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,lzcnt,movbe,popcnt,xsave")]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        proven!(enabled(work))
    }

    #[inline(always)]
    fn splat(self, lane: i32) -> __m512i {
        proven!(_mm512_set1_epi32(lane))
    }

    #[inline(always)]
    fn load(self, lanes: [f32; 16]) -> __m512i {
        proven!(transmute::<[f32; 16], __m512i>(lanes))
    }

    #[inline(always)]
    fn widen(self, codes: [i8; 32]) -> __m512i {
        proven!(_mm512_cvtepi8_epi16(bytemuck::cast(codes)))
    }

    #[inline(always)]
    fn pair(self, one: __m512i, other: __m512i) -> [__m512i; 2] {
        proven!([_mm512_unpacklo_epi16(one, other), _mm512_unpackhi_epi16(one, other)])
    }

    #[inline(always)]
    fn in_order(self, [low, high]: [__m512i; 2]) -> [__m512i; 2] {
        proven!({
            let first = transmute::<[i64; 8], __m512i>([0, 1, 8, 9, 2, 3, 10, 11]);
            let second = _mm512_add_epi64(first, _mm512_set1_epi64(4));
            [
                _mm512_permutex2var_epi64(low, first, high),
                _mm512_permutex2var_epi64(low, second, high),
            ]
        })
    }

    #[inline(always)]
    fn add_products(self, sums: __m512i, left: __m512i, right: __m512i) -> __m512i {
        proven!(_mm512_dpwssd_epi32(sums, left, right))
    }

    #[inline(always)]
    fn totals(self, [a, b, c, d]: [__m512i; 4], units: [f32; 4], scale: f32) -> [f32; 4] {
        proven!({
            let ab = _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let cd = _mm512_add_epi32(_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            let all =
                _mm512_add_epi32(_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
            let all = _mm512_cvtepi32_ps(all);
            let halves =
                _mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all));
            add_halves(self.0, halves, units, scale)
        })
    }

    #[inline(always)]
    fn blend(self, means: [f32; 16], sums: __m512i, keep: f32, take: f32) -> [f32; 16] {
        proven!({
            let kept = _mm512_mul_ps(transmute::<[f32; 16], __m512>(means), _mm512_set1_ps(keep));
            let blended = _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums), _mm512_set1_ps(take), kept);
            transmute::<__m512, [f32; 16]>(blended)
        })
    }
}
