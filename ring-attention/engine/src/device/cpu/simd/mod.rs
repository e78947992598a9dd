//! The few vector operations that the kernel needs.
//!
//! `fearless_simd` supplies them, except for AVX-512. Its AVX-512 level needs Ice Lake, which would
//! leave Skylake and Cascade Lake servers at half their vector width.

#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod integers;
#[cfg(test)]
mod plain;
mod portable;
mod traits;

#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::Avx512;
#[cfg(target_arch = "x86_64")]
pub(crate) use integers::{IntegerSimd, Vnni};
#[cfg(test)]
pub(crate) use plain::{Plain, unpair};
pub(crate) use traits::{MAX_LEN, PairSimd, Simd, Vector};
