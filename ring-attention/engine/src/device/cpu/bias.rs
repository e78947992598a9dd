//! The gradient of a bias that has an element for each key.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::shared_rows::atomic;
use crate::{
    error::{Result, zeroed},
    spec::Dimensions,
};

/// The most terms that are added one by one in f32. A million of them would be a percent off.
const NARROW_TERMS: usize = 128;

/// The bits of each element's sum. Cells that run together add to different ones.
pub(super) enum BiasSums<'a> {
    /// In the result itself.
    F32(&'a [AtomicU32]),
    /// For a bias that so many queries share that it is small beside their scores.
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

    /// No other thread may be at the same element.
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
