//! The matrix products, which keep their sums in registers.
// Indexed loops over arrays of constant length unroll, and keep the vectors in registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::{
    isa::{MAX_WIDTH, VECTORS, width},
    prefetch::BlockPrefetcher,
    simd::{Simd, Vector},
};

/// The terms that one iteration of a product's loop adds to each sum. Unrolling saves instructions,
/// which matters most on a core that is shared with another hardware thread.
const UNROLL: usize = 4;

/// One value for each lane of a tile.
pub(super) type Lanes<S> = [<S as Simd>::Vector; VECTORS];

/// How each lane's new sums are combined with its old ones: `old · keep + new · take`.
#[derive(Clone, Copy)]
pub(super) struct Blend<S: Simd> {
    pub(super) keep: Lanes<S>,
    pub(super) take: Lanes<S>,
}

impl<S: Simd> Blend<S> {
    /// The blend that simply adds the new sums to the old.
    #[inline(always)]
    pub(super) fn add(simd: S) -> Self {
        Self { keep: splat(simd, 1.0), take: splat(simd, 1.0) }
    }

    /// Blends `sums` into `row`.
    #[inline(always)]
    pub(super) fn apply(&self, simd: S, sums: Lanes<S>, row: &mut [f32]) {
        let mut lanes = load(simd, row);
        for i in 0..VECTORS {
            lanes[i] = sums[i].mul_add(self.take[i], lanes[i] * self.keep[i]);
        }
        store::<S>(lanes, row);
    }
}

/// Compiles `work` as a function of its own, which then has all the registers to itself.
#[inline(never)]
pub(super) fn apart<S: Simd, T>(simd: S, work: impl FnOnce() -> T) -> T {
    simd.vectorize(work)
}

#[inline(always)]
pub(super) fn splat<S: Simd>(simd: S, value: f32) -> Lanes<S> {
    [S::Vector::splat(simd, value); VECTORS]
}

/// The first `N` vectors of `values`.
#[inline(always)]
pub(super) fn vectors<S: Simd, const N: usize>(simd: S, values: &[f32]) -> [S::Vector; N] {
    let (values, len) = (&values[..N * S::LEN], S::LEN);
    let mut vectors = [S::Vector::splat(simd, 0.0); N];
    for i in 0..N {
        vectors[i] = S::Vector::from_slice(simd, &values[i * len..][..len]);
    }
    vectors
}

#[inline(always)]
pub(super) fn put<S: Simd, const N: usize>(vectors: [S::Vector; N], values: &mut [f32]) {
    let (values, len) = (&mut values[..N * S::LEN], S::LEN);
    for i in 0..N {
        vectors[i].store_slice(&mut values[i * len..][..len]);
    }
}

#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, row: &[f32]) -> Lanes<S> {
    vectors(simd, row)
}

#[inline(always)]
pub(super) fn store<S: Simd>(lanes: Lanes<S>, row: &mut [f32]) {
    put::<S, VECTORS>(lanes, row);
}

#[inline(always)]
pub(super) fn times<S: Simd>(mut lanes: Lanes<S>, factors: Lanes<S>) -> Lanes<S> {
    for i in 0..VECTORS {
        lanes[i] = lanes[i] * factors[i];
    }
    lanes
}

/// Adds `terms` to `sums`, which may be fewer.
#[inline(always)]
pub(super) fn add<S: Simd>(simd: S, mut terms: Lanes<S>, sums: &mut [f32]) {
    if sums.len() < width::<S>() {
        let mut all = [0.0; MAX_WIDTH];
        store::<S>(terms, &mut all);
        return sums.iter_mut().zip(all).for_each(|(sum, term)| *sum += term);
    }
    let before = load(simd, sums);
    for i in 0..VECTORS {
        terms[i] = terms[i] + before[i];
    }
    store::<S>(terms, sums);
}

#[inline(always)]
fn accumulate<S: Simd>(simd: S, sums: &mut Lanes<S>, factor: f32, lanes: Lanes<S>) {
    let factor = S::Vector::splat(simd, factor);
    for i in 0..VECTORS {
        sums[i] = factor.mul_add(lanes[i], sums[i]);
    }
}

/// A product whose output rows are made `N` at a time, with all their sums in registers.
pub(super) trait Product<S: Simd> {
    /// Makes `rows`, whose number is a multiple of `N`.
    fn rows<const N: usize>(&mut self, simd: S, rows: Range<usize>);

    /// Makes `count` rows: `ROWS` at a time, then the rest in ever smaller groups.
    #[inline(always)]
    fn make<const ROWS: usize>(&mut self, simd: S, count: usize) {
        // A group of two rows has too few independent sums to hide the latency of a multiply-add.
        // So if two rows would be left over, the last eight are made as 4 + 4 and not as 6 + 2.
        let spare = if ROWS == 6 && count > ROWS && count % ROWS == 2 { 8 } else { 0 };
        let done = self.groups::<ROWS>(simd, 0, count - spare);
        let done = self.groups::<4>(simd, done, count);
        let done = self.groups::<2>(simd, done, count);
        self.groups::<1>(simd, done, count);
    }

    /// Makes as many groups of `N` rows as fit in `from..count`, and returns the first row that is
    /// left.
    #[inline(always)]
    fn groups<const N: usize>(&mut self, simd: S, from: usize, count: usize) -> usize {
        let to = count - (count - from) % N;
        if from < to {
            apart(
                simd,
                #[inline(always)]
                || self.rows::<N>(simd, from..to),
            );
        }
        to
    }
}

/// Some `rows` of `width` values each.
#[inline(always)]
fn lanes_of(values: &mut [f32], rows: Range<usize>, width: usize) -> &mut [f32] {
    &mut values[rows.start * width..rows.end * width]
}

/// `out[r] = Σ_c matrix[r][c] · tile[c]`, for each row of `out`.
#[inline(always)]
pub(super) fn multiply<S: Simd, const ROWS: usize>(
    simd: S,
    matrix: &[f32],
    tile: &[f32],
    out: &mut [f32],
    prefetcher: &mut BlockPrefetcher,
) {
    struct ByRow<'a> {
        matrix: &'a [f32],
        tile: &'a [f32],
        out: &'a mut [f32],
        prefetcher: &'a mut BlockPrefetcher,
    }

    impl<S: Simd> Product<S> for ByRow<'_> {
        #[inline(always)]
        fn rows<const N: usize>(&mut self, simd: S, rows: Range<usize>) {
            let (tile, width) = (self.tile, width::<S>());
            let columns = tile.len() / width;
            let mut matrix = &self.matrix[rows.start * columns..];
            for out in lanes_of(self.out, rows, width).chunks_exact_mut(N * width) {
                self.prefetcher.advance(simd);
                let mut rows = [&matrix[..columns]; N];
                for row in &mut rows {
                    (*row, matrix) = matrix.split_at(columns);
                }
                let mut sums = [splat(simd, 0.0); N];
                let whole = columns / UNROLL;
                for (iteration, lanes) in (0..whole).zip(tile.chunks_exact(UNROLL * width)) {
                    for u in 0..UNROLL {
                        let lanes = load(simd, &lanes[u * width..]);
                        for r in 0..N {
                            let factor = rows[r].as_chunks::<UNROLL>().0[iteration][u];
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
                for r in 0..N {
                    store::<S>(sums[r], &mut out[r * width..]);
                }
            }
        }
    }
    let count = out.len() / width::<S>();
    ByRow { matrix, tile, out, prefetcher }.make::<ROWS>(simd, count);
}

/// A matrix packed into contiguous strips, each of as many columns as a product takes at once. If a
/// matrix with long rows were read down its columns in place, its elements would compete for a few
/// sets of the cache.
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
        /// The rows that are copied to all the strips together, while they are in the L1 cache.
        const RUN: usize = 8;
        struct Pack<'a> {
            matrix: &'a [f32],
            columns: usize,
            out: &'a mut [f32],
        }

        impl<S: Simd> Product<S> for Pack<'_> {
            #[inline(always)]
            fn rows<const N: usize>(&mut self, _: S, span: Range<usize>) {
                let (matrix, columns) = (self.matrix, self.columns);
                let rows = matrix.len() / columns;
                let out = lanes_of(self.out, span.clone(), rows).as_chunks_mut::<N>().0;
                let row = |row: usize| matrix[row * columns..][span.clone()].as_chunks::<N>().0;
                let strips = span.len() / N;
                for first in (0..rows / RUN).map(|run| run * RUN) {
                    let run: [_; RUN] = std::array::from_fn(|r| &row(first + r)[..strips]);
                    for strip in 0..strips {
                        let out = &mut out[strip * rows + first..][..RUN];
                        (0..RUN).for_each(|r| out[r] = run[r][strip]);
                    }
                }
                for rest in rows - rows % RUN..rows {
                    (0..strips).for_each(|strip| out[strip * rows + rest] = row(rest)[strip]);
                }
            }
        }
        Pack { matrix, columns, out: scratch }.make::<ROWS>(simd, columns);
        Self { values: scratch, rows: matrix.len() / columns }
    }
}

/// Blends `Σ_r matrix[skip + r][c] · tile[r]` into `out[c]`, for each column of `matrix`.
#[inline(always)]
pub(super) fn multiply_transposed<S: Simd, const ROWS: usize>(
    simd: S,
    matrix: Strips,
    skip: usize,
    tile: &[f32],
    blend: Blend<S>,
    out: &mut [f32],
) {
    struct ByColumn<'a, S: Simd> {
        matrix: Strips<'a>,
        skip: usize,
        tile: &'a [f32],
        blend: Blend<S>,
        out: &'a mut [f32],
    }

    impl<S: Simd> Product<S> for ByColumn<'_, S> {
        #[inline(always)]
        fn rows<const N: usize>(&mut self, simd: S, columns: Range<usize>) {
            let (matrix, skip, tile, width) = (self.matrix, self.skip, self.tile, width::<S>());
            let mut strips = matrix.values[columns.start * matrix.rows..].as_chunks::<N>().0;
            for out in lanes_of(self.out, columns, width).chunks_exact_mut(N * width) {
                let strip;
                (strip, strips) = strips.split_at(matrix.rows);
                let (strip, rest) = strip[skip..][..tile.len() / width].as_chunks::<UNROLL>();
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
                for c in 0..N {
                    self.blend.apply(simd, sums[c], &mut out[c * width..]);
                }
            }
        }
    }
    let count = out.len() / width::<S>();
    ByColumn { matrix, skip, tile, blend, out }.make::<ROWS>(simd, count);
}

/// `out[r] += Σ_t Σ_lane tiles[t][r][lane] · panel[t][lane]`: sums over the lanes of several tiles,
/// which lie `stride` values apart. Here the lanes of `panel` and `out` are columns of a head.
#[inline(always)]
pub(super) fn multiply_across<S: Simd, const ROWS: usize>(
    simd: S,
    tiles: &[f32],
    stride: usize,
    panel: &[f32],
    out: &mut [f32],
) {
    struct AcrossLanes<'a> {
        tiles: &'a [f32],
        stride: usize,
        panel: &'a [f32],
        out: &'a mut [f32],
    }

    impl<S: Simd> Product<S> for AcrossLanes<'_> {
        #[inline(always)]
        fn rows<const N: usize>(&mut self, simd: S, rows: Range<usize>) {
            let (tiles, stride, panel, width) = (self.tiles, self.stride, self.panel, width::<S>());
            let groups = lanes_of(self.out, rows.clone(), width).chunks_exact_mut(N * width);
            for (out, first) in groups.zip((rows.start * width..).step_by(N * width)) {
                let mut sums = [splat(simd, 0.0); N];
                for r in 0..N {
                    sums[r] = load(simd, &out[r * width..]);
                }
                for (t, panel) in panel.chunks_exact(width * width).enumerate() {
                    let factors = &tiles[t * stride + first..][..N * width];
                    for iteration in 0..width / UNROLL {
                        for u in 0..UNROLL {
                            let lane = iteration * UNROLL + u;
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
    }
    let count = out.len() / width::<S>();
    AcrossLanes { tiles, stride, panel, out }.make::<ROWS>(simd, count);
}

/// Multiplies each row of `tile` by `factors`. It is written with vectors because the compiler
/// would vectorise a plain loop down the columns.
#[inline(always)]
pub(super) fn scale<S: Simd>(simd: S, tile: &mut [f32], factors: Lanes<S>) {
    for row in tile.chunks_exact_mut(width::<S>()) {
        store::<S>(times::<S>(load(simd, row), factors), row);
    }
}

/// `Σ_c a[c] · b[c]` for each lane, in the order in which [`multiply`] adds its terms.
#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> Lanes<S> {
    let mut sums = splat(simd, 0.0);
    for (a, b) in a.chunks_exact(width::<S>()).zip(b.chunks_exact(width::<S>())) {
        let (a, b) = (load(simd, a), load(simd, b));
        for i in 0..VECTORS {
            sums[i] = a[i].mul_add(b[i], sums[i]);
        }
    }
    sums
}
