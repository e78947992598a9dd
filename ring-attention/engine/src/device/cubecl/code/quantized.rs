//! Rows in [8 bits](Quantization), as words of four elements.

use cubecl::prelude::*;

use super::strides::Strides;
use crate::spec::Quantization;

/// The value of the lowest byte of `word`, before its row's scale.
#[cube]
pub fn widen(word: u32, #[comptime] format: Quantization) -> f32 {
    let size = word & 0x7f;
    if comptime!(format == Quantization::Int8) {
        f32::cast_from(size) - f32::cast_from(word & 0x80)
    } else {
        let subnormal = u32::reinterpret(f32::cast_from(size) / 512.0f32);
        f32::reinterpret((word & 0x80) << 24 | select(size < 8, subnormal, (size + 960) << 20))
    }
}

/// The byte of a `value` that has been divided by its row's scale.
#[cube]
fn narrow(value: f32, #[comptime] format: Quantization) -> u32 {
    if comptime!(format == Quantization::Int8) {
        u32::cast_from(f32::round(value) + 256.0f32) & 0xff
    } else {
        let bits = u32::reinterpret(value) & 0x7fff_ffff;
        let size = f32::reinterpret(bits);
        let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - 960;
        let subnormal = u32::cast_from(f32::round(size * 512.0f32));
        u32::reinterpret(value) >> 24 & 0x80 | select(size < 0.015_625f32, subnormal, normal)
    }
}

/// Each thread encodes one of the `count` rows of `source`.
#[cube(launch)]
pub fn quantize<E: Float>(
    source: &[E],
    target: &mut [u32],
    strides: &Strides,
    columns: usize,
    row_words: usize,
    count: usize,
    largest: f32,
    #[comptime] format: Quantization,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS < count {
        let start = strides.start(ABSOLUTE_POS);
        let mut size = 0u32;
        for column in 0..columns {
            size =
                max(size, u32::reinterpret(f32::cast_from(source[start + column])) & 0x7fff_ffff);
        }
        let scale = f32::reinterpret(size) / largest;
        let is_finite = size < 0x7f80_0000;
        let is_normal = is_finite && u32::reinterpret(scale) >= 0x80_0000;
        let words = columns.div_ceil(4);
        for word in 0..words {
            let mut bytes = 0u32;
            for column in 4 * word..min(4 * word + 4, columns) {
                let value = f32::cast_from(source[start + column]) / scale;
                bytes |= narrow(value, format) << (8 * (column % 4) as u32);
            }
            target[ABSOLUTE_POS * row_words + word] = select(is_normal, bytes, 0u32);
        }
        let otherwise = select(is_finite, 0u32, 0x7fc0_0000u32);
        target[ABSOLUTE_POS * row_words + words] =
            select(is_normal, u32::reinterpret(scale), otherwise);
    }
}
