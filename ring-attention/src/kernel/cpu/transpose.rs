//! Between rows, as arrays hold them, and tiles, which have a row in each lane.
#![allow(clippy::needless_range_loop)]

use fearless_simd::{SimdBase, f32x4};

use super::simd::Simd;

/// `out[c][r] = matrix[r][c]`, for so many rows and columns.
#[inline(always)]
pub(super) fn transpose<S: Simd>(
    simd: S,
    matrix: &[f32],
    [rows, columns]: [usize; 2],
    out: &mut [f32],
) {
    // Blocks of 4 × 4 need no shuffle across the halves of a wider vector, which is the slow kind.
    let (tall, wide) = (rows - rows % 4, columns - columns % 4);
    for first in (0..tall / 4).map(|block| 4 * block) {
        let mut four = [&[][..]; 4];
        for r in 0..4 {
            four[r] = &matrix[(first + r) * columns..].as_chunks::<4>().0[..wide / 4];
        }
        let mut out = &mut *out;
        for block in 0..wide / 4 {
            let row = |r: usize| f32x4::from_slice(simd.base(), &four[r][block]);
            let (even, odd) = (row(0).interleave(row(2)), row(1).interleave(row(3)));
            let ((a, b), (c, d)) = (even.0.interleave(odd.0), even.1.interleave(odd.1));
            for column in [a, b, c, d] {
                let own;
                (own, out) = out.split_at_mut(rows);
                column.store_slice(&mut own[first..first + 4]);
            }
        }
    }
    for r in if wide == columns { tall } else { 0 }..rows {
        for c in if r < tall { wide } else { 0 }..columns {
            out[c * rows + r] = matrix[r * columns + c];
        }
    }
}
