//! The few vector operations that the kernel needs.
//!
//! `fearless_simd` supplies them, except for AVX-512. Its AVX-512 level needs Ice Lake, which would
//! leave Skylake and Cascade Lake servers at half their vector width.

#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;
mod traits;

#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::Avx512;
pub(crate) use traits::{MAX_LEN, Simd, Vector};
