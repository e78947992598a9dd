//! A K/V head's keys or values, in whichever dtype and order they are stored.

use super::{
    floats::{Floats, scale_into},
    prefetch::Region,
    simd::Simd,
    stored::{E4m3, Stored},
};
use crate::{
    device::Params,
    error::Result,
    spec::{Interval, Packed, PageTable, Quantization},
};

#[derive(Clone, Copy)]
pub(super) enum Elements<'a> {
    Floats(Floats<'a>),
    Int8(&'a [i8]),
    Fp8(&'a [E4m3]),
}

impl<'a> Elements<'a> {
    pub(super) fn new(bytes: &'a [u8], params: &Params<[u8]>) -> Result<Self> {
        Ok(match params.quantization {
            None => Self::Floats(Floats::new(bytes, params.precision)?),
            Some(Quantization::Int8) => Self::Int8(bytemuck::cast_slice(bytes)),
            Some(Quantization::Fp8) => Self::Fp8(bytemuck::cast_slice(bytes)),
        })
    }

    /// Drops the first `count`, which may be more than there are.
    pub(super) fn skip(self, count: usize) -> Self {
        match self {
            Self::Floats(floats) => Self::Floats(floats.skip(count)),
            Self::Int8(codes) => Self::Int8(codes.get(count..).unwrap_or_default()),
            Self::Fp8(codes) => Self::Fp8(codes.get(count..).unwrap_or_default()),
        }
    }

    /// All the bytes, and how many make an element.
    #[inline(always)]
    fn bytes(self) -> (&'a [u8], usize) {
        match self {
            Self::Floats(floats) => floats.bytes(),
            Self::Int8(codes) => (bytemuck::cast_slice(codes), 1),
            Self::Fp8(codes) => (bytemuck::cast_slice(codes), 1),
        }
    }
}

/// A K/V head's keys, or its values, in one block.
#[derive(Clone, Copy)]
pub(super) struct HeadArray<'a> {
    /// The memory from the head's first row onwards.
    pub(super) elements: Elements<'a>,
    pub(super) columns: usize,
    /// The elements from one row to the next.
    pub(super) stride: usize,
    pub(super) pages: PageTable<'a>,
}

impl<'a> HeadArray<'a> {
    pub(super) const EMPTY: Self = Self {
        elements: Elements::Floats(Floats::F32(&[])),
        columns: 1,
        stride: 1,
        pages: PageTable(&[]),
    };

    /// The elements of a row, with its scale if it has one.
    #[inline(always)]
    fn row_len(&self) -> usize {
        if matches!(self.elements, Elements::Floats(_)) { self.columns } else { self.stride }
    }

    /// Whether other data, such as other heads, lies between its rows.
    pub(super) fn is_strided(&self) -> bool {
        self.stride > self.row_len()
    }

    /// The memory that holds `rows`, for prefetching. Past the first page, it is a guess.
    #[inline(always)]
    pub(super) fn region(&self, rows: Interval<Packed>) -> Region {
        let ((bytes, size), first) = (self.elements.bytes(), self.pages.locate(rows.start()));
        Region {
            start: bytes.as_ptr().wrapping_add(first * self.stride * size),
            rows: rows.len(),
            row_bytes: self.row_len() * size,
            stride: self.stride * size,
        }
    }

    /// A function from a row to the bits of its elements, which must be of 16.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub(super) fn bits(self) -> impl Fn(usize) -> &'a [u16] {
        let all: &[u16] = bytemuck::try_cast_slice(self.elements.bytes().0).unwrap_or_default();
        #[inline(always)]
        move |row| &all[self.pages.locate(row) * self.stride..][..self.columns]
    }

    /// Returns `rows` as contiguous f32 values. They are borrowed in place if they are stored that
    /// way, and otherwise copied into `scratch`.
    #[inline(always)]
    pub(super) fn widen<'s, S: Simd>(
        &self,
        simd: S,
        rows: Interval<Packed>,
        scratch: &'s mut [f32],
    ) -> &'s [f32]
    where
        'a: 's,
    {
        let (Self { elements, columns, stride, pages }, mut done) = (*self, 0);
        for run in pages.runs(rows.start()..rows.end()) {
            let (first, len) = (run.start * stride, run.len() * columns);
            if let Elements::Floats(Floats::F32(all)) = elements
                && (stride, run.len()) == (columns, rows.len())
            {
                return &all[first..][..len];
            }
            // Rows with no gaps are widened as one.
            let together = if stride == columns { len } else { columns };
            let outs = scratch[done..][..len].chunks_exact_mut(together);
            for (row, out) in outs.enumerate() {
                let start = first + row * stride;
                match elements {
                    Elements::Floats(all) => all.scale(simd, start, 1.0, out),
                    Elements::Int8(all) => dequantize(simd, &all[start..], out),
                    Elements::Fp8(all) => dequantize(simd, &all[start..], out),
                }
            }
            done += len;
        }
        &scratch[..done]
    }
}

#[inline(always)]
fn dequantize<S: Simd, T: Stored>(simd: S, row: &[T], out: &mut [f32]) {
    scale_into(simd, row, T::scale(row, out.len()), out);
}
