//! Packing bf16 values in pairs, which is how matrix units take the terms of a sum.
//!
//! A pair is kept in the bits of an f32, with the earlier term in the low half.

use crate::device::cpu::unit::LANES;

/// The pairs that hold a row of so many values, padded to whole vectors.
#[inline(always)]
pub(super) const fn padded_pairs(values: usize) -> usize {
    values.div_ceil(2).next_multiple_of(LANES)
}

/// Pairs each value of `low` with the one of `high` at the same index.
#[inline(always)]
pub(super) fn interleave(low: &[u16], high: &[u16], out: &mut [f32]) {
    #[inline(always)]
    fn each(low: &[u16], high: &[u16], out: &mut [f32]) {
        for ((out, &low), &high) in out.iter_mut().zip(low).zip(high) {
            *out = f32::from_bits(u32::from(low) | u32::from(high) << 16);
        }
    }
    // Runs of a constant length become single vectors.
    let (low, high) =
        (low[..out.len()].as_chunks::<LANES>(), high[..out.len()].as_chunks::<LANES>());
    let out = out.as_chunks_mut::<LANES>();
    for ((out, &low), &high) in out.0.iter_mut().zip(low.0).zip(high.0) {
        each(&low, &high, out);
    }
    each(low.1, high.1, out.1);
}

/// Replaces each NaN and each infinity by 0, and says whether there was one.
#[inline(always)]
pub(super) fn make_finite(pairs: &mut [f32]) -> bool {
    const EXPONENT: u16 = 0x7f80;
    let values: &mut [u16] = bytemuck::cast_slice_mut(pairs);
    let found = values.iter().fold(0, |largest, value| (value & EXPONENT).max(largest)) == EXPONENT;
    if found {
        values
            .iter_mut()
            .filter(|value| **value & EXPONENT == EXPONENT)
            .for_each(|value| *value = 0);
    }
    found
}
