//! The register-level pieces: the two matrix products and the exponential.
// Indexed loops over arrays of constant length unroll, and keep the vectors in registers.
#![allow(clippy::needless_range_loop)]

use fearless_simd::prelude::*;

use super::isa::{VECTORS, width};

/// One value for each lane of a tile.
pub(super) type Lanes<S> = [<S as Simd>::f32s; VECTORS];

#[inline(always)]
pub(super) fn splat<S: Simd>(simd: S, value: f32) -> Lanes<S> {
    [S::f32s::splat(simd, value); VECTORS]
}

#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, row: &[f32]) -> Lanes<S> {
    let (row, len) = (&row[..width::<S>()], S::f32s::LEN);
    let mut lanes = splat(simd, 0.0);
    for i in 0..VECTORS {
        lanes[i] = S::f32s::from_slice(simd, &row[i * len..][..len]);
    }
    lanes
}

#[inline(always)]
pub(super) fn store<S: Simd>(lanes: Lanes<S>, row: &mut [f32]) {
    let (row, len) = (&mut row[..width::<S>()], S::f32s::LEN);
    for i in 0..VECTORS {
        lanes[i].store_slice(&mut row[i * len..][..len]);
    }
}

#[inline(always)]
fn accumulate<S: Simd>(simd: S, sums: &mut Lanes<S>, factor: f32, lanes: Lanes<S>) {
    let factor = S::f32s::splat(simd, factor);
    for i in 0..VECTORS {
        sums[i] = factor.mul_add(lanes[i], sums[i]);
    }
}

/// `out[r] = Σ_d matrix[r][d] · tile[d]`, for each row of `matrix`, which has `depth` columns.
#[inline(always)]
pub(super) fn multiply<S: Simd, const ROWS: usize>(
    simd: S,
    matrix: &[f32],
    depth: usize,
    tile: &[f32],
    out: &mut [f32],
) {
    let whole = matrix.len() / depth / ROWS * ROWS;
    let (matrix, out) = (matrix.split_at(whole * depth), out.split_at_mut(whole * width::<S>()));
    multiply_by::<S, ROWS>(simd, matrix.0, depth, tile, out.0);
    multiply_by::<S, 1>(simd, matrix.1, depth, tile, out.1);
}

#[inline(always)]
fn multiply_by<S: Simd, const ROWS: usize>(
    simd: S,
    matrix: &[f32],
    depth: usize,
    tile: &[f32],
    out: &mut [f32],
) {
    let width = width::<S>();
    for (matrix, out) in matrix.chunks_exact(ROWS * depth).zip(out.chunks_exact_mut(ROWS * width)) {
        let mut rows = [&matrix[..depth]; ROWS];
        for r in 0..ROWS {
            rows[r] = &matrix[r * depth..][..depth];
        }
        let mut sums = [splat(simd, 0.0); ROWS];
        for (d, lanes) in (0..depth).zip(tile.chunks_exact(width)) {
            let lanes = load(simd, lanes);
            for r in 0..ROWS {
                accumulate(simd, &mut sums[r], rows[r][d], lanes);
            }
        }
        for r in 0..ROWS {
            store::<S>(sums[r], &mut out[r * width..]);
        }
    }
}

/// `out[c] = out[c] · keep + Σ_r matrix[r][c] · tile[r]`, for each column of `matrix`.
#[inline(always)]
pub(super) fn multiply_transposed<S: Simd, const ROWS: usize>(
    simd: S,
    matrix: &[f32],
    tile: &[f32],
    keep: Lanes<S>,
    out: &mut [f32],
) {
    let width = width::<S>();
    let columns = out.len() / width;
    let whole = columns / ROWS * ROWS;
    for first in (0..whole).step_by(ROWS) {
        columns_by::<S, ROWS>(simd, matrix, columns, first, tile, keep, &mut out[first * width..]);
    }
    for first in whole..columns {
        columns_by::<S, 1>(simd, matrix, columns, first, tile, keep, &mut out[first * width..]);
    }
}

#[inline(always)]
fn columns_by<S: Simd, const ROWS: usize>(
    simd: S,
    matrix: &[f32],
    columns: usize,
    first: usize,
    tile: &[f32],
    keep: Lanes<S>,
    out: &mut [f32],
) {
    let width = width::<S>();
    let mut sums = [splat(simd, 0.0); ROWS];
    assert!(first < columns && ROWS <= columns - first);
    for (row, lanes) in matrix.chunks_exact(columns).zip(tile.chunks_exact(width)) {
        let (row, lanes) = (&row[first..][..ROWS], load(simd, lanes));
        for c in 0..ROWS {
            accumulate(simd, &mut sums[c], row[c], lanes);
        }
    }
    let out = &mut out[..ROWS * width];
    for c in 0..ROWS {
        merge(simd, sums[c], keep, &mut out[c * width..]);
    }
}

/// `row = row · keep + sums`.
#[inline(always)]
pub(super) fn merge<S: Simd>(simd: S, sums: Lanes<S>, keep: Lanes<S>, row: &mut [f32]) {
    let mut lanes = load(simd, row);
    for i in 0..VECTORS {
        lanes[i] = lanes[i].mul_add(keep[i], sums[i]);
    }
    store::<S>(lanes, row);
}

/// e^x for x below 88. It is exactly 0 from -87.7 down, -inf included, and NaN for NaN.
///
/// Scores stay in natural units until here, so that no finite one overflows on its way to base 2.
#[inline(always)]
pub(super) fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    use std::f32::consts::LOG2_E;
    /// Adding it rounds to a whole number, and leaves that plus the exponent bias in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    /// Minimax for (2^f - 1) / f on [-1/2, 1/2], highest power first. 2^f is within 1e-7.
    const SERIES: [f32; 5] =
        [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147];

    let floor = S::f32s::splat(simd, -88.0);
    let x = x.simd_lt(floor).select(floor, x);
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let fraction = x.mul_sub(LOG2_E, rounded - ROUNDER);
    let mut series = S::f32s::splat(simd, SERIES[0]);
    for coefficient in [SERIES[1], SERIES[2], SERIES[3], SERIES[4], 1.0] {
        series = series.mul_add(fraction, coefficient);
    }
    series * S::f32s::from_bits(rounded.to_bits() << 23)
}

#[cfg(test)]
mod tests {
    use super::{
        super::isa::{Isa, Vectorised},
        *,
    };

    struct Exp(f32);

    impl Vectorised for Exp {
        type Output = f32;

        #[inline(always)]
        fn run<S: Simd, const ROWS: usize>(self, simd: S) -> f32 {
            exp(simd, S::f32s::splat(simd, self.0))[0]
        }
    }

    #[test]
    fn the_exponential_is_accurate_and_exact_at_its_ends() {
        for isa in Isa::available() {
            for x in (0..87_000).map(|step| step as f32 * -0.001) {
                let error = (f64::from(isa.run(Exp(x))) / f64::from(x).exp() - 1.0).abs();
                // The second term is the rounding of x · log2(e) to f32.
                assert!(error < 3e-7 + 8e-8 * f64::from(-x), "{isa:?}: e^{x} is off by {error}");
            }
            assert_eq!(isa.run(Exp(0.0)), 1.0);
            assert_eq!([-88.0, f32::MIN, f32::NEG_INFINITY].map(|x| isa.run(Exp(x))), [0.0; 3]);
            assert!(isa.run(Exp(f32::NAN)).is_nan());
        }
    }
}
