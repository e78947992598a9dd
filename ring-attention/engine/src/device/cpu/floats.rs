//! Reading and writing the three dtypes as f32.

use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{
    simd::{Simd, Vector},
    stored::Stored,
};
use crate::{
    device::{Geometry, Strided, View},
    error::{Error, Result},
    spec::Precision,
};

/// A slice of any of the three dtypes.
#[derive(Clone, Copy)]
pub(super) enum Floats<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    BF16(&'a [bf16]),
}

impl<'a> Floats<'a> {
    pub(super) fn new(bytes: &'a [u8], precision: Precision) -> Result<Self> {
        fn whole<T: bytemuck::Pod>(bytes: &[u8]) -> Result<&[T]> {
            let unaligned = |_| Error::InvalidInput("an array's memory is not aligned".into());
            match &bytes[..bytes.len() - bytes.len() % size_of::<T>()] {
                [] => Ok(&[]),
                bytes => bytemuck::try_cast_slice(bytes).map_err(unaligned),
            }
        }
        match precision {
            Precision::F32 => whole(bytes).map(Self::F32),
            Precision::F16 => whole(bytes).map(Self::F16),
            Precision::BF16 => whole(bytes).map(Self::BF16),
        }
    }

    /// Drops the first `count` elements. That may be more than there are, because an array with no
    /// rows may start past the end of its memory.
    pub(super) fn skip(self, count: usize) -> Self {
        match self {
            Self::F32(values) => Self::F32(values.get(count..).unwrap_or_default()),
            Self::F16(values) => Self::F16(values.get(count..).unwrap_or_default()),
            Self::BF16(values) => Self::BF16(values.get(count..).unwrap_or_default()),
        }
    }

    #[inline(always)]
    pub(super) fn get(self, index: usize) -> f32 {
        match self {
            Self::F32(values) => values[index],
            Self::F16(values) => values[index].to_f32(),
            Self::BF16(values) => values[index].to_f32(),
        }
    }

    /// All the bytes, and how many make an element.
    #[inline(always)]
    pub(super) fn bytes(self) -> (&'a [u8], usize) {
        match self {
            Self::F32(values) => (bytemuck::cast_slice(values), 4),
            Self::F16(values) => (bytemuck::cast_slice(values), 2),
            Self::BF16(values) => (bytemuck::cast_slice(values), 2),
        }
    }

    /// Fills `out` with the elements from `first` on, times `factor`.
    #[inline(always)]
    pub(super) fn scale<S: Simd>(self, simd: S, first: usize, factor: f32, out: &mut [f32]) {
        match self {
            Self::F32(values) => scale_into(simd, &values[first..], factor, out),
            Self::F16(values) => scale_into(simd, &values[first..], factor, out),
            Self::BF16(values) => scale_into(simd, &values[first..], factor, out),
        }
    }
}

/// Fills `out` with the first of the `values`, times `factor`.
#[inline(always)]
pub(super) fn scale_into<S: Simd, T: Stored>(simd: S, values: &[T], factor: f32, out: &mut [f32]) {
    let mut values = values[..out.len()].chunks_exact(S::LEN);
    let mut out = out.chunks_exact_mut(S::LEN);
    for (out, values) in out.by_ref().zip(values.by_ref()) {
        (T::load(simd, values) * S::Vector::splat(simd, factor)).store_slice(out);
    }
    for (out, value) in out.into_remainder().iter_mut().zip(values.remainder()) {
        *out = value.wide() * factor;
    }
}

/// A [`View`] of one of the three dtypes.
#[derive(Clone, Copy)]
pub(super) struct FloatView<'a> {
    pub(super) elements: Floats<'a>,
    pub(super) geometry: Geometry,
}

impl<'a> FloatView<'a> {
    pub(super) fn new(Strided { memory, geometry }: View<'a>) -> Result<Self> {
        let memory = if geometry.is_empty() { &[] } else { memory };
        Ok(Self {
            elements: Floats::new(memory, Precision::of("an array", geometry.dtype)?)?,
            geometry,
        })
    }

    /// One element of the row at `[entry, head, token]`.
    #[inline(always)]
    pub(super) fn get(&self, row: [usize; 3], column: usize) -> f32 {
        self.elements.get(self.geometry.start(row) + column)
    }

    /// Fills `out` with that row, times `factor`.
    #[inline(always)]
    pub(super) fn scale<S: Simd>(&self, simd: S, row: [usize; 3], factor: f32, out: &mut [f32]) {
        self.elements.scale(simd, self.geometry.start(row), factor, out);
    }
}

/// Rounds `values` into `target`, which is aligned for the precision and holds as many.
#[inline(always)]
pub(super) fn narrow(values: &[f32], precision: Precision, target: &mut [u8]) {
    use bytemuck::cast_slice_mut;
    match precision {
        Precision::F32 => cast_slice_mut(target).copy_from_slice(values),
        Precision::F16 => cast_slice_mut::<_, f16>(target).convert_from_f32_slice(values),
        // This rounds to the nearest, and to even on a tie. Unlike the conversion in `half`, it
        // vectorises.
        Precision::BF16 => {
            for (narrow, value) in cast_slice_mut::<_, u16>(target).iter_mut().zip(values) {
                let bits = value.to_bits();
                let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
                *narrow = (if value.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16;
            }
        }
    }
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
