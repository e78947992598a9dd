//! Encodes rows in 8 bits.

use super::{floats::FloatView, isa::Vectorised, simd::Simd};
use crate::spec::Quantization;

pub(super) struct Quantize<'a> {
    pub(super) format: Quantization,
    pub(super) source: FloatView<'a>,
    pub(super) target: &'a mut [u8],
    pub(super) row_bytes: usize,
}

impl Vectorised for Quantize<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) {
        let Self { format, source, target, row_bytes } = self;
        let [batch, heads, tokens, columns] = source.geometry.shape;
        let mut values = vec![0.0; columns];
        for (number, row) in (0..batch * heads * tokens).zip(target.chunks_exact_mut(row_bytes)) {
            let start = source.geometry.start_in_head(number / tokens, number % tokens);
            source.elements.scale(simd, start, 1.0, &mut values);
            format.encode(&values, row);
        }
    }
}
