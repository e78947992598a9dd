use std::ops::Range;

use burn::tensor::Bytes;
use bytemuck::{cast_slice, cast_slice_mut};

use crate::{Result, error::zeroed, kernel::Storage};

/// Only memory from `allocate`, which is whole f32 values, is cleared and added to.
impl Storage for Bytes {
    fn allocate(bytes: usize) -> Result<Self> {
        Ok(Self::from_elems(zeroed::<f32>(&[bytes.div_ceil(4).max(1)])?))
    }

    fn clear(&mut self, bytes: usize) {
        self[..bytes].fill(0);
    }

    fn add(&mut self, spans: impl Iterator<Item = Range<usize>>, source: &Self) {
        let (target, mut source): (&mut [f32], &[f32]) = (cast_slice_mut(self), cast_slice(source));
        for span in spans {
            let terms;
            (terms, source) = source.split_at(span.len() / 4);
            target[span.start / 4..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    }
}
