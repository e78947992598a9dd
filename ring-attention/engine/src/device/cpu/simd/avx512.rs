//! AVX-512 as every processor since Skylake has it, and with its extension for bf16.
#![allow(unsafe_code)]

use std::{arch::x86_64::*, array, mem::transmute, ops, sync::LazyLock};

use fearless_simd::{Avx2, Level};
use half::f16;

use super::traits::{PairSimd, Simd, Vector};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512<const BF16: bool>(Avx2);

impl<const BF16: bool> Avx512<BF16> {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        Level::new().as_avx2().filter(|_| present).map(Self)
    }

    pub(crate) fn is_amd(self) -> bool {
        // In a virtual machine, CPUID takes microseconds.
        static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
            let CpuidResult { ebx, edx, ecx, .. } = __cpuid(0);
            [ebx, edx, ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD"
        });
        *IS_AMD
    }
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    type Vector = Register;
    type Base = Avx2;
    const LEN: usize = 16;

    #[inline(always)]
    fn base(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        // This must list all the features of `Avx2` too, or that level's functions would not be
        // inlined.
        #[inline]
        #[target_feature(enable = "avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,lzcnt,movbe,popcnt,xsave")]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[inline]
        #[target_feature(enable = "avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,lzcnt,movbe,popcnt,xsave")]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn with_bf16<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` holds the proof of the first features, and `detect` found the others.
        unsafe { if BF16 { with_bf16(work) } else { enabled(work) } }
    }
}

/// A 512-bit vector. It can only be made from an [`Avx512`] or from other registers, so having one
/// proves that the machine has AVX-512.
#[derive(Clone, Copy)]
pub(crate) struct Register(__m512);

/// Calls intrinsics that touch no memory. Use it only in a function that is given an `Avx512` or a
/// `Register`.
macro_rules! on_registers {
    ($intrinsics:expr) => {
        // SAFETY: the caller's `Avx512` or `Register` proves that the machine has these
        // instructions.
        unsafe { $intrinsics }
    };
}

macro_rules! operators {
    ($($name:ident $method:ident $intrinsic:ident),*) => {$(
        impl ops::$name for Register {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(on_registers!($intrinsic(self.0, other.0)))
            }
        }
    )*};
}
operators!(Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl<const BF16: bool> Vector<Avx512<BF16>> for Register {
    #[inline(always)]
    fn splat(_: Avx512<BF16>, value: f32) -> Self {
        Self(on_registers!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn from_slice(_: Avx512<BF16>, values: &[f32]) -> Self {
        // SAFETY: the machine has the instruction, and it reads the 16 values of this slice.
        Self(unsafe { _mm512_loadu_ps(values[..16].as_ptr()) })
    }

    #[inline(always)]
    fn from_f16(_: Avx512<BF16>, values: &[f16]) -> Option<Self> {
        let values = bytemuck::cast::<[f16; 16], __m256i>(*values.first_chunk()?);
        Some(Self(on_registers!(_mm512_cvtph_ps(values))))
    }

    #[inline(always)]
    fn store_slice(self, values: &mut [f32]) {
        // SAFETY: the machine has the instruction, and it writes the 16 values of this slice.
        unsafe { _mm512_storeu_ps(values[..16].as_mut_ptr(), self.0) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(on_registers!(_mm512_fmadd_ps(self.0, factor.0, term.0)))
    }

    #[inline(always)]
    fn mul_sub(self, factor: Self, term: Self) -> Self {
        Self(on_registers!(_mm512_fmsub_ps(self.0, factor.0, term.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(on_registers!(_mm512_max_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(on_registers!(_mm512_min_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(on_registers!(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(
            self.0
        )))))
    }

    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        on_registers!(_mm512_reduce_add_ps(self.0))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> (Self, Self) {
        on_registers!({
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            (
                Self(_mm512_permutex2var_ps(self.0, low, other.0)),
                Self(_mm512_permutex2var_ps(self.0, high, other.0)),
            )
        })
    }
}

impl PairSimd for Avx512<true> {
    #[inline(always)]
    fn round(self, first: Register, second: Register) -> Register {
        Register(on_registers!(transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(
            second.0, first.0
        ))))
    }

    #[inline(always)]
    fn round_pairs(self, low: Register, high: Register) -> Register {
        let alternating: [u16; 32] = array::from_fn(|half| (half / 2 + half % 2 * 16) as u16);
        let in_turn = self.round(low, high).0;
        Register(on_registers!(_mm512_castsi512_ps(_mm512_permutexvar_epi16(
            transmute::<[u16; 32], __m512i>(alternating),
            _mm512_castps_si512(in_turn),
        ))))
    }

    #[inline(always)]
    fn add_products(self, sums: Register, left: Register, right: Register) -> Register {
        Register(on_registers!(_mm512_dpbf16_ps(
            sums.0,
            transmute::<__m512, __m512bh>(left.0),
            transmute::<__m512, __m512bh>(right.0),
        )))
    }
}
