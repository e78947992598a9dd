//! Reading and writing the three dtypes as f32.

use std::ops::Range;

use burn::tensor::Bytes;
use comm_core::Memory;
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{
    simd::{Simd, Vector},
    stored::Stored,
};
use crate::{
    Dimensions, Error, Result,
    kernel::{Goal, Outputs, Precision, RowType, Rows},
};

#[derive(Clone, Copy)]
pub(super) enum Floats<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    BF16(&'a [bf16]),
}

impl<'a> Floats<'a> {
    pub(super) fn new(rows: &'a Rows<Bytes>, precision: Precision) -> Result<Self> {
        let bytes = rows.memory.host().and_then(|bytes| bytes.get(rows.offset..));
        let floats = bytes.and_then(|bytes| match precision {
            _ if bytes.is_empty() => Some(Self::F32(&[])),
            Precision::F32 => bytemuck::try_cast_slice(bytes).ok().map(Self::F32),
            Precision::F16 => bytemuck::try_cast_slice(bytes).ok().map(Self::F16),
            Precision::BF16 => bytemuck::try_cast_slice(bytes).ok().map(Self::BF16),
        });
        floats.ok_or_else(|| {
            Error::InvalidInput("a tensor's memory is unreadable or unaligned".into())
        })
    }

    #[inline(always)]
    pub(super) fn get(self, index: usize) -> f32 {
        match self {
            Self::F32(values) => values[index],
            Self::F16(values) => values[index].to_f32(),
            Self::BF16(values) => values[index].to_f32(),
        }
    }

    #[inline(always)]
    pub(super) fn bytes(self, range: Range<usize>) -> &'a [u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice(&values[range]),
            Self::F16(values) => bytemuck::cast_slice(&values[range]),
            Self::BF16(values) => bytemuck::cast_slice(&values[range]),
        }
    }

    /// The elements in `range`: where they lie if they are f32, else widened into `scratch`.
    #[inline(always)]
    pub(super) fn widen<'s, S: Simd>(
        self,
        simd: S,
        range: Range<usize>,
        scratch: &'s mut [f32],
    ) -> &'s [f32]
    where
        'a: 's,
    {
        if let Self::F32(values) = self {
            return &values[range];
        }
        let scratch = &mut scratch[..range.len()];
        self.scale(simd, range.start, 1.0, scratch);
        scratch
    }

    /// Fills `out` with the elements from `first` on, times `factor`.
    #[inline(always)]
    pub(super) fn scale<S: Simd>(self, simd: S, first: usize, factor: f32, out: &mut [f32]) {
        #[inline(always)]
        fn scale<S: Simd, T: Stored>(simd: S, values: &[T], factor: f32, out: &mut [f32]) {
            let mut values = values[..out.len()].chunks_exact(S::LEN);
            let mut out = out.chunks_exact_mut(S::LEN);
            for (out, values) in out.by_ref().zip(values.by_ref()) {
                (T::load(simd, values) * S::Vector::splat(simd, factor)).store_slice(out);
            }
            for (out, value) in out.into_remainder().iter_mut().zip(values.remainder()) {
                *out = value.wide() * factor;
            }
        }
        match self {
            Self::F32(values) => scale(simd, &values[first..], factor, out),
            Self::F16(values) => scale(simd, &values[first..], factor, out),
            Self::BF16(values) => scale(simd, &values[first..], factor, out),
        }
    }
}

/// Rounds `values` into `target`, which is aligned for the precision and holds as many.
#[inline(always)]
pub(super) fn narrow(values: &[f32], precision: Precision, target: &mut [u8]) {
    use bytemuck::cast_slice_mut;
    match precision {
        Precision::F32 => cast_slice_mut(target).copy_from_slice(values),
        Precision::F16 => cast_slice_mut::<_, f16>(target).convert_from_f32_slice(values),
        // To the nearest, and to even on a tie. Unlike `half`'s, this vectorises.
        Precision::BF16 => {
            for (narrow, value) in cast_slice_mut::<_, u16>(target).iter_mut().zip(values) {
                let bits = value.to_bits();
                let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
                *narrow = (if value.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16;
            }
        }
    }
}

/// Zeroed memory for an array of this shape and precision.
pub(crate) fn zeros(shape: &[usize], precision: Precision) -> Result<Bytes> {
    use crate::error::zeroed;
    Ok(match precision {
        Precision::F32 => Bytes::from_elems(zeroed::<f32>(shape)?),
        Precision::F16 => Bytes::from_elems(zeroed::<f16>(shape)?),
        Precision::BF16 => Bytes::from_elems(zeroed::<bf16>(shape)?),
    })
}

/// Zeroed memory for the arrays of a forward pass.
pub(super) fn outputs(goal: Goal, dims: &Dimensions, of: Precision) -> Result<Outputs<Bytes>> {
    goal.outputs(of, dims.value_dim).try_map(|RowType { precision, columns }| {
        zeros(&[dims.batch, dims.heads, dims.queries, columns], precision)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_rounds_as_the_half_crate_does() {
        let around = |high: u32| [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| high << 16 | low);
        let values: Vec<_> = (0..=0xffff).flat_map(around).map(f32::from_bits).collect();
        let mut got = vec![0u16; values.len()];
        narrow(&values, Precision::BF16, bytemuck::cast_slice_mut(&mut got));
        for (value, got) in values.into_iter().zip(got) {
            assert_eq!(got, bf16::from_f32(value).to_bits(), "{value}");
        }
    }
}
