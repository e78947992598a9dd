//! The gradient of a bias that has an element for each key.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::shared_rows::atomic;
use crate::{
    error::{Result, zeroed},
    spec::Dimensions,
};

/// The most terms that an element may sum in f32. Beyond that the sums are f64, because a million
/// f32 terms would be a percent off.
const NARROW_TERMS: usize = 128;

/// The sum for each element of the bias, as the bits of a float.
///
/// (Q, KV) blocks that run at the same time add to different elements. So the atomics serve only to
/// share the array among threads, and a plain load and store will do for an addition.
pub(super) enum BiasSums<'a> {
    /// The sums are made in the result itself.
    F32(&'a [AtomicU32]),
    /// The sums are made in a separate array. Many queries share each element of such a bias, so
    /// the array is small beside their scores.
    F64 { sums: Vec<AtomicU64>, result: &'a mut [f32] },
}

impl<'a> BiasSums<'a> {
    /// For a bias of this `shape`, whose gradient goes to `result`.
    pub(super) fn new(result: &'a mut [f32], shape: [usize; 4], dims: &Dimensions) -> Result<Self> {
        let queries = dims.batch * dims.heads * dims.queries;
        if queries / shape[..3].iter().product::<usize>().max(1) <= NARROW_TERMS {
            result.fill(0.0);
            return Ok(Self::F32(atomic(result)));
        }
        Ok(Self::F64 { sums: zeroed(&shape)?.into_iter().map(AtomicU64::new).collect(), result })
    }

    /// Adds `term` to one element. No other thread may be adding to the same one.
    #[inline(always)]
    pub(super) fn add(&self, index: usize, term: f32) {
        match self {
            Self::F32(sums) => {
                let sum = f32::from_bits(sums[index].load(Relaxed)) + term;
                sums[index].store(sum.to_bits(), Relaxed);
            }
            Self::F64 { sums, .. } => {
                let sum = f64::from_bits(sums[index].load(Relaxed)) + f64::from(term);
                sums[index].store(sum.to_bits(), Relaxed);
            }
        }
    }

    /// Leaves the sums in the result.
    pub(super) fn finish(self) {
        if let Self::F64 { sums, result } = self {
            let sums = sums.into_iter().map(|bits| f64::from_bits(bits.into_inner()));
            result.iter_mut().zip(sums).for_each(|(value, sum)| *value = sum as f32);
        }
    }
}
