//! The register-level pieces: the matrix products.
// Indexed loops over arrays of constant length unroll, and keep the vectors in registers.
#![allow(clippy::needless_range_loop)]

use fearless_simd::prelude::*;

use super::isa::{VECTORS, width};

/// Terms of a sum per turn of its loop. Fewer instructions per product matter most on a core that
/// is shared with another hardware thread.
const UNROLL: usize = 4;

/// One value for each lane of a tile.
pub(super) type Lanes<S> = [<S as Simd>::f32s; VECTORS];

/// Compiles `work` as a function of its own, which then has all the registers to itself.
#[inline(never)]
pub(super) fn apart<S: Simd, T>(simd: S, work: impl FnOnce() -> T) -> T {
    simd.vectorize(work)
}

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

/// A product whose output rows are made `N` at a time, with all their sums in registers.
pub(super) trait Product<S: Simd> {
    fn rows<const N: usize>(&mut self, simd: S, first: usize);

    /// Makes `count` rows: `ROWS` at a time, then the rest in ever smaller groups.
    #[inline(always)]
    fn make<const ROWS: usize>(&mut self, simd: S, count: usize) {
        let done = self.groups::<ROWS>(simd, 0, count);
        let done = self.groups::<4>(simd, done, count);
        let done = self.groups::<2>(simd, done, count);
        self.groups::<1>(simd, done, count);
    }

    #[inline(always)]
    fn groups<const N: usize>(&mut self, simd: S, from: usize, count: usize) -> usize {
        let to = count - (count - from) % N;
        if from < to {
            apart(
                simd,
                #[inline(always)]
                || {
                    for first in (from..to).step_by(N) {
                        self.rows::<N>(simd, first);
                    }
                },
            );
        }
        to
    }
}

/// `out[r] = Σ_c matrix[r][c] · tile[c]`, for each row of `matrix`.
#[inline(always)]
pub(super) fn multiply<S: Simd, const ROWS: usize>(
    simd: S,
    matrix: &[f32],
    tile: &[f32],
    out: &mut [f32],
) {
    struct ByRow<'a>(&'a [f32], &'a [f32], &'a mut [f32]);

    impl<S: Simd> Product<S> for ByRow<'_> {
        #[inline(always)]
        fn rows<const N: usize>(&mut self, simd: S, first: usize) {
            let (Self(matrix, tile, out), width) = (self, width::<S>());
            let columns = tile.len() / width;
            let mut rows = [&matrix[..columns]; N];
            for r in 0..N {
                rows[r] = &matrix[(first + r) * columns..][..columns];
            }
            let mut sums = [splat(simd, 0.0); N];
            let whole = columns / UNROLL;
            for (step, lanes) in (0..whole).zip(tile.chunks_exact(UNROLL * width)) {
                for u in 0..UNROLL {
                    let lanes = load(simd, &lanes[u * width..]);
                    for r in 0..N {
                        let factor = rows[r].as_chunks::<UNROLL>().0[step][u];
                        accumulate(simd, &mut sums[r], factor, lanes);
                    }
                }
            }
            for c in whole * UNROLL..columns {
                let lanes = load(simd, &tile[c * width..]);
                for r in 0..N {
                    accumulate(simd, &mut sums[r], rows[r][c], lanes);
                }
            }
            let out = &mut out[first * width..][..N * width];
            for r in 0..N {
                store::<S>(sums[r], &mut out[r * width..]);
            }
        }
    }
    let count = out.len() / width::<S>();
    ByRow(matrix, tile, out).make::<ROWS>(simd, count);
}

/// A matrix in strips of as many columns as a product takes at once, each strip in one piece. Read
/// down its columns in place, a matrix with long rows would fall into a few sets of the cache.
#[derive(Clone, Copy)]
pub(super) struct Strips<'a> {
    values: &'a [f32],
    rows: usize,
}

impl<'a> Strips<'a> {
    #[inline(always)]
    pub(super) fn new<S: Simd, const ROWS: usize>(
        simd: S,
        matrix: &[f32],
        columns: usize,
        scratch: &'a mut [f32],
    ) -> Self {
        struct Pack<'a>(&'a [f32], usize, &'a mut [f32]);

        impl<S: Simd> Product<S> for Pack<'_> {
            #[inline(always)]
            fn rows<const N: usize>(&mut self, _: S, first: usize) {
                let Self(matrix, columns, out) = self;
                let strip = out[first * (matrix.len() / *columns)..].as_chunks_mut::<N>().0;
                for (out, row) in strip.iter_mut().zip(matrix.chunks_exact(*columns)) {
                    out.copy_from_slice(&row[first..][..N]);
                }
            }
        }
        Pack(matrix, columns, scratch).make::<ROWS>(simd, columns);
        Self { values: scratch, rows: matrix.len() / columns }
    }
}

/// `out[c] = out[c] · keep + Σ_r matrix[skip + r][c] · tile[r]`, for each column of `matrix`.
#[inline(always)]
pub(super) fn multiply_transposed<S: Simd, const ROWS: usize>(
    simd: S,
    (matrix, skip): (Strips, usize),
    tile: &[f32],
    keep: Lanes<S>,
    out: &mut [f32],
) {
    struct ByColumn<'a, S: Simd>(Strips<'a>, usize, &'a [f32], Lanes<S>, &'a mut [f32]);

    impl<S: Simd> Product<S> for ByColumn<'_, S> {
        #[inline(always)]
        fn rows<const N: usize>(&mut self, simd: S, first: usize) {
            let (Self(matrix, skip, tile, keep, out), width) = (self, width::<S>());
            let strip = &matrix.values[first * matrix.rows + *skip * N..][..tile.len() / width * N];
            let (strip, rest) = strip.as_chunks::<N>().0.as_chunks::<UNROLL>();
            let mut sums = [splat(simd, 0.0); N];
            for (rows, lanes) in strip.iter().zip(tile.chunks_exact(UNROLL * width)) {
                for u in 0..UNROLL {
                    let lanes = load(simd, &lanes[u * width..]);
                    for c in 0..N {
                        accumulate(simd, &mut sums[c], rows[u][c], lanes);
                    }
                }
            }
            for (row, lanes) in
                rest.iter().zip(tile[strip.len() * UNROLL * width..].chunks_exact(width))
            {
                let lanes = load(simd, lanes);
                for c in 0..N {
                    accumulate(simd, &mut sums[c], row[c], lanes);
                }
            }
            let out = &mut out[first * width..][..N * width];
            for c in 0..N {
                merge(simd, sums[c], *keep, &mut out[c * width..]);
            }
        }
    }
    let count = out.len() / width::<S>();
    ByColumn(matrix, skip, tile, keep, out).make::<ROWS>(simd, count);
}

/// `out[r] += Σ_t Σ_lane tiles[t][r][lane] · panel[t][lane]`: sums over the lanes of several tiles,
/// which lie `stride` values apart. Here the lanes of `panel` and `out` are columns of a head.
#[inline(always)]
pub(super) fn multiply_across<S: Simd, const ROWS: usize>(
    simd: S,
    (tiles, stride): (&[f32], usize),
    panel: &[f32],
    out: &mut [f32],
) {
    struct Across<'a>(&'a [f32], usize, &'a [f32], &'a mut [f32]);

    impl<S: Simd> Product<S> for Across<'_> {
        #[inline(always)]
        fn rows<const N: usize>(&mut self, simd: S, first: usize) {
            let (Self(tiles, stride, panel, out), width) = (self, width::<S>());
            let out = &mut out[first * width..][..N * width];
            let mut sums = [splat(simd, 0.0); N];
            for r in 0..N {
                sums[r] = load(simd, &out[r * width..]);
            }
            for (t, panel) in panel.chunks_exact(width * width).enumerate() {
                let factors = &tiles[t * *stride + first * width..][..N * width];
                for step in 0..width / UNROLL {
                    for u in 0..UNROLL {
                        let lane = step * UNROLL + u;
                        let columns = load(simd, &panel[lane * width..]);
                        for r in 0..N {
                            accumulate(simd, &mut sums[r], factors[r * width + lane], columns);
                        }
                    }
                }
            }
            for r in 0..N {
                store::<S>(sums[r], &mut out[r * width..]);
            }
        }
    }
    let count = out.len() / width::<S>();
    Across(tiles, stride, panel, out).make::<ROWS>(simd, count);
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
