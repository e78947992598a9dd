//! The gradient of a bias that has an element for each key.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::{Dimensions, Result, error::zeroed};

/// The most terms that are added one by one in f32. A million of them would be a percent off.
const NARROW_TERMS: usize = 128;

/// The bits of each element's sum. Cells that run together add to different ones.
pub(super) enum BiasSums {
    F32(Vec<AtomicU32>),
    /// For a bias that so many queries share that it is small beside their scores.
    F64(Vec<AtomicU64>),
}

impl BiasSums {
    pub(super) fn new(shape: [usize; 4], dims: &Dimensions) -> Result<Self> {
        let queries = dims.batch * dims.heads * dims.queries;
        Ok(match queries / shape[..3].iter().product::<usize>().max(1) {
            ..=NARROW_TERMS => Self::F32(zeroed(&shape)?.into_iter().map(AtomicU32::new).collect()),
            _ => Self::F64(zeroed(&shape)?.into_iter().map(AtomicU64::new).collect()),
        })
    }

    /// No other thread may be at the same element.
    #[inline(always)]
    pub(super) fn add(&self, index: usize, term: f32) {
        match self {
            Self::F32(sums) => {
                let sum = f32::from_bits(sums[index].load(Relaxed)) + term;
                sums[index].store(sum.to_bits(), Relaxed);
            }
            Self::F64(sums) => {
                let sum = f64::from_bits(sums[index].load(Relaxed)) + f64::from(term);
                sums[index].store(sum.to_bits(), Relaxed);
            }
        }
    }

    pub(super) fn into_values(self) -> Vec<f32> {
        match self {
            Self::F32(sums) => sums.into_iter().map(|x| f32::from_bits(x.into_inner())).collect(),
            Self::F64(sums) => {
                sums.into_iter().map(|x| f64::from_bits(x.into_inner()) as f32).collect()
            }
        }
    }
}
