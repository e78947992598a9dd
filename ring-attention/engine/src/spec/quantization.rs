//! Keys and values in 8 bits.
//!
//! A row is one byte for each column, zeros up to a multiple of four bytes, and then its scale in f32.
//! An element stands for itself times the scale. So a row is copied and sent like any other.

use std::fmt;

/// How a [`Cache`](crate::Cache) stores keys and values in 8 bits. Each token has a scale for each
/// head, which takes its largest element to the largest code. Kernels widen them as they read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// Integers from -127 to 127. An element is off by at most 1/254 of the largest in its row.
    Int8,
    /// The floats E4M3, up to 448. An element is off by at most 1/16 of itself, or 1/458,752 of the
    /// largest in its row.
    Fp8,
}

/// Adding this to a small f32 leaves it, rounded to the nearest even integer, in the lowest bits.
pub(crate) const ROUNDER: f32 = (3 << 22) as f32;
/// The least normal E4M3 number, and the step between those below it.
const LEAST_NORMAL: f32 = 1.0 / 64.0;
const SUBNORMAL_STEP: f32 = 1.0 / 512.0;
/// The difference between the exponent biases of f32 and E4M3, where an E4M3 code has its exponent.
const REBIAS: u32 = (127 - 7) << 3;

impl Quantization {
    pub(crate) fn largest(self) -> f32 {
        match self {
            Self::Int8 => 127.0,
            Self::Fp8 => 448.0,
        }
    }

    /// The byte at which a row of so many `columns` has its scale.
    #[inline(always)]
    pub(crate) fn scale_offset(columns: usize) -> usize {
        columns.next_multiple_of(size_of::<f32>())
    }

    /// The bytes of a row, on a device whose rows start at multiples of `alignment`.
    pub(crate) fn row_bytes(columns: usize, alignment: usize) -> usize {
        (Self::scale_offset(columns) + size_of::<f32>()).next_multiple_of(alignment)
    }

    #[inline(always)]
    pub(crate) fn scale(row: &[u8], columns: usize) -> f32 {
        bytemuck::pod_read_unaligned(&row[Self::scale_offset(columns)..][..size_of::<f32>()])
    }

    /// Values that are not all finite get a scale of NaN. Those whose scale would be subnormal get 0.
    #[inline(always)]
    pub(crate) fn encode(self, values: &[f32], row: &mut [u8]) {
        // Among numbers without a sign, the order of the bits puts infinity and NaN last.
        let size = f32::from_bits(values.iter().fold(0, |most, x| most.max(x.abs().to_bits())));
        let scale = size / self.largest();
        row.fill(0);
        let codes = row.iter_mut().zip(values);
        let scale = match self {
            _ if !size.is_finite() => f32::NAN,
            _ if !scale.is_normal() => 0.0,
            Self::Int8 => {
                codes.for_each(|(code, x)| *code = (x / scale + ROUNDER).to_bits() as u8);
                scale
            }
            Self::Fp8 => {
                codes.for_each(|(code, x)| *code = to_e4m3(x / scale));
                scale
            }
        };
        row[Self::scale_offset(values.len())..][..4].copy_from_slice(&scale.to_ne_bytes());
    }

    pub(crate) fn decode(self, row: &[u8], values: &mut [f32]) {
        let scale = Self::scale(row, values.len());
        for (value, &code) in values.iter_mut().zip(row) {
            *value = scale * if self == Self::Int8 { (code as i8).into() } else { from_e4m3(code) };
        }
    }
}

/// Rounds to the nearest, and to even on a tie. `value` must not be past 448 by more than rounding.
#[inline(always)]
fn to_e4m3(value: f32) -> u8 {
    let bits = value.abs().to_bits();
    let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub(REBIAS);
    let subnormal = (value.abs() / SUBNORMAL_STEP + ROUNDER).to_bits();
    (value.to_bits() >> 24) as u8 & 0x80
        | if value.abs() < LEAST_NORMAL { subnormal } else { normal } as u8
}

/// The code of NaN, which is never written, reads as 480.
#[inline(always)]
pub(crate) fn from_e4m3(code: u8) -> f32 {
    let (sign, size) = (u32::from(code & 0x80) << 24, u32::from(code & 0x7f));
    let subnormal = (size as i32 as f32 * SUBNORMAL_STEP).to_bits();
    f32::from_bits(sign | if size < 8 { subnormal } else { (size + REBIAS) << 20 })
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Int8 => "int8",
            Self::Fp8 => "fp8",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e4m3_has_its_known_values_and_rounds_ties_to_even() {
        let known = [(1, 1.0 / 512.0), (8, 1.0 / 64.0), (0x38, 1.0), (0x7e, 448.0), (0xc4, -3.0)];
        assert!(known.into_iter().all(|(code, value)| from_e4m3(code) == value));
        for code in 0..0x7e {
            let (low, high) = (from_e4m3(code), from_e4m3(code + 1));
            let middle = low.midpoint(high);
            let got = [low, middle.next_down(), middle, middle.next_up(), -high].map(to_e4m3);
            assert_eq!(got, [code, code, code + code % 2, code + 1, (code + 1) | 0x80]);
        }
    }

    #[test]
    fn rows_come_back_within_the_stated_error_and_keep_their_codes_the_second_time() {
        let values: Vec<_> = (0..61).map(|at| (at as f32).sin() * 1.3f32.powi(-at)).collect();
        let largest = values.iter().fold(0f32, |most, x| most.max(x.abs()));
        for format in [Quantization::Int8, Quantization::Fp8] {
            let (mut row, mut again, mut back) = ([0; 68], [0; 68], [0.0; 61]);
            format.encode(&values, &mut row);
            format.decode(&row, &mut back);
            for (x, back) in values.iter().zip(back) {
                let bound = match format {
                    Quantization::Int8 => largest / 254.0,
                    Quantization::Fp8 => (x.abs() / 16.0).max(largest / 458_752.0),
                };
                assert!((x - back).abs() <= bound, "{format}: {x} became {back}");
            }
            format.encode(&back, &mut again);
            assert_eq!(row[..64], again[..64]);

            for (given, is_nan) in [(0.0, false), (f32::INFINITY, true), (f32::NAN, true)] {
                format.encode(&[given, 0.0], &mut row);
                format.decode(&row, &mut back[..2]);
                assert!(back[..2].iter().all(|&x| if is_nan { x.is_nan() } else { x == 0.0 }));
            }
        }
    }
}
