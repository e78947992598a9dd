//! Transposes between rows, as arrays hold them, and tiles, which have one row in each lane.
#![allow(clippy::needless_range_loop)]

use super::{
    math::apart,
    simd::{MAX_LEN, Simd, Vector},
};

/// `out[c][r] = matrix[r][c]`, for a matrix of `rows` by `columns`.
#[inline(always)]
pub(super) fn transpose<S: Simd>(
    simd: S,
    matrix: &[f32],
    rows: usize,
    columns: usize,
    out: &mut [f32],
) {
    if rows.min(columns) < S::LEN {
        for (r, row) in matrix.chunks_exact(columns).take(rows).enumerate() {
            row.iter().enumerate().for_each(|(c, &value)| out[c * rows + r] = value);
        }
        return;
    }
    apart(
        simd,
        #[inline(always)]
        || {
            // The last square along a side may overlap the one before it.
            let start = |square: usize, side: usize| (square * S::LEN).min(side - S::LEN);
            for down in 0..rows.div_ceil(S::LEN) {
                for across in 0..columns.div_ceil(S::LEN) {
                    let (r, c) = (start(down, rows), start(across, columns));
                    let to = &mut out[c * rows + r..];
                    square(simd, &matrix[r * columns + c..], columns, to, rows);
                }
            }
        },
    );
}

/// Transposes a square whose side is one vector long. A stride is the distance between an array's
/// rows.
#[inline(always)]
fn square<S: Simd>(simd: S, from: &[f32], from_stride: usize, to: &mut [f32], to_stride: usize) {
    let mut vectors = [S::Vector::splat(simd, 0.0); MAX_LEN];
    for i in 0..S::LEN {
        vectors[i] = S::Vector::from_slice(simd, &from[i * from_stride..][..S::LEN]);
    }
    // Each round rotates the bits of an element's index by one, until row and column have swapped.
    for _ in 0..S::LEN.ilog2() {
        let before = vectors;
        for i in 0..S::LEN / 2 {
            (vectors[2 * i], vectors[2 * i + 1]) = before[i].interleave(before[S::LEN / 2 + i]);
        }
    }
    for i in 0..S::LEN {
        vectors[i].store_slice(&mut to[i * to_stride..][..S::LEN]);
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::isa::{Isa, Vectorised},
        *,
    };

    /// Transposes a matrix of these sides, whose elements are their own indices.
    struct Counting {
        rows: usize,
        columns: usize,
    }

    impl Vectorised for Counting {
        type Output = Vec<f32>;

        #[inline(always)]
        fn run<S: Simd, const ROWS: usize>(self, simd: S) -> Vec<f32> {
            let matrix: Vec<_> = (0..self.rows * self.columns).map(|index| index as f32).collect();
            let mut out = vec![f32::NAN; matrix.len()];
            transpose(simd, &matrix, self.rows, self.columns, &mut out);
            out
        }
    }

    #[test]
    fn every_element_arrives_whatever_the_sides() {
        for isa in Isa::available() {
            for (rows, columns) in (1..=35).flat_map(|r| (1..=35).map(move |c| (r, c))) {
                let source = |index: usize| (index % rows * columns + index / rows) as f32;
                let expected: Vec<_> = (0..rows * columns).map(source).collect();
                assert_eq!(isa.run(Counting { rows, columns }), expected, "{isa:?}");
            }
        }
    }
}
