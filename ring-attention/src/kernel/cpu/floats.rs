//! Reading and writing the three dtypes as f32.

use std::ops::Range;

use burn::tensor::Bytes;
use comm_core::Memory;
use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::{
    Error, Result,
    kernel::{Precision, Rows},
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

    /// The elements in `range`: where they lie if they are f32, else widened into `scratch`.
    #[inline(always)]
    pub(super) fn widen<'s>(self, range: Range<usize>, scratch: &'s mut [f32]) -> &'s [f32]
    where
        'a: 's,
    {
        let scratch = &mut scratch[..range.len()];
        match self {
            Self::F32(values) => return &values[range],
            Self::F16(values) => values[range].convert_to_f32_slice(scratch),
            // A shift, which vectorises; `half` also tests each value for NaN.
            Self::BF16(values) => {
                for (wide, value) in scratch.iter_mut().zip(&values[range]) {
                    *wide = f32::from_bits(u32::from(value.to_bits()) << 16);
                }
            }
        }
        scratch
    }
}

/// Rounds `values` into `target`, which is aligned for the precision and holds as many.
pub(super) fn narrow(values: &[f32], precision: Precision, target: &mut [u8]) {
    use bytemuck::cast_slice_mut;
    match precision {
        Precision::F32 => cast_slice_mut(target).copy_from_slice(values),
        Precision::F16 => cast_slice_mut::<_, f16>(target).convert_from_f32_slice(values),
        Precision::BF16 => cast_slice_mut::<_, bf16>(target).convert_from_f32_slice(values),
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
