//! The products of the decode kernel, which stream keys and values through the registers.
// Indexed loops over arrays of constant length unroll, and keep the vectors in registers.
#![allow(clippy::needless_range_loop)]

use super::{
    isa::{MAX_WIDTH, width},
    math::{Blend, apart, store},
    prefetch::StreamPrefetcher,
    simd::{MAX_LEN, Simd, Vector},
    stored::Stored,
};

/// The most queries that share one read of a key or a value.
pub(super) const QUERIES: usize = 4;
/// Vectors of a key that a dot product takes at once.
const RUN: usize = 4;

/// The keys or the values of a key chunk, each where it lies.
#[derive(Clone, Copy)]
pub(super) struct KeyRows<'a, T> {
    pub(super) elements: &'a [T],
    /// The element at which each row starts.
    pub(super) starts: &'a [usize],
    pub(super) columns: usize,
}

impl<'a, T> KeyRows<'a, T> {
    #[inline(always)]
    pub(super) fn row(&self, index: usize) -> &'a [T] {
        &self.elements[self.starts[index]..][..self.columns]
    }
}

impl<T: Stored> KeyRows<'_, T> {
    /// Multiplies each key's scores or weights in the first so many `lanes` by the scale of its row.
    #[inline(always)]
    pub(super) fn apply_scales<S: Simd>(&self, simd: S, tile: &mut [f32], lanes: usize) {
        for first in (0..lanes).step_by(S::LEN).filter(|_| T::IS_SCALED) {
            for (row, &start) in tile.chunks_exact_mut(width::<S>()).zip(self.starts) {
                let scale = S::Vector::splat(simd, T::scale(&self.elements[start..], self.columns));
                let row = &mut row[first..][..S::LEN];
                (S::Vector::from_slice(simd, row) * scale).store_slice(row);
            }
        }
    }
}

/// A way to multiply a tile's queries with rows of `T`.
pub(super) trait DecodeProducts<S: Simd, T> {
    /// Turns `queries` of so many `columns`, in place, into what [`scores`](Self::scores) reads.
    fn prepare(&mut self, queries: &mut [f32], columns: usize);

    /// `out[key][query] = keys[key] · queries[query]`, with the key's scale.
    fn scores(
        &self,
        simd: S,
        keys: KeyRows<T>,
        queries: &[f32],
        out: &mut [f32],
        prefetcher: &mut StreamPrefetcher,
    );

    /// Blends `Σ_key weights[key][query] · values[key]` into `sums[query]`. The weights have the scales
    /// of the values in them.
    fn weighted(
        &self,
        simd: S,
        values: KeyRows<T>,
        weights: Weights,
        sums: &mut [f32],
        blend: Blend<S>,
        prefetcher: &mut StreamPrefetcher,
    );
}

/// Rows are widened to f32 in registers.
pub(super) struct InF32;

impl<S: Simd, T: Stored> DecodeProducts<S, T> for InF32 {
    #[inline(always)]
    fn prepare(&mut self, queries: &mut [f32], columns: usize) {
        queries.chunks_exact_mut(columns).for_each(arrange::<S, T>);
    }

    #[inline(always)]
    fn scores(
        &self,
        simd: S,
        keys: KeyRows<T>,
        queries: &[f32],
        out: &mut [f32],
        prefetcher: &mut StreamPrefetcher,
    ) {
        scores(simd, keys, queries, out, prefetcher);
        keys.apply_scales(simd, out, queries.len() / keys.columns);
    }

    #[inline(always)]
    fn weighted(
        &self,
        simd: S,
        values: KeyRows<T>,
        weights: Weights,
        sums: &mut [f32],
        blend: Blend<S>,
        prefetcher: &mut StreamPrefetcher,
    ) {
        weighted(simd, values, weights, sums, blend, prefetcher);
    }
}

/// Calls `$work::<S, T, Q, N>(simd, first, ..., prefetcher)` for all `$count` queries, `Q` at a
/// time. `N` is how many keys, or vectors of columns, go with them, so that `Q × N` sums fit in the
/// registers. The prefetcher is passed by value and returned, so that it can stay in registers too.
macro_rules! by_queries {
    ($simd:ident, $prefetcher:ident, $count:expr, $work:ident($($argument:expr),*)) => {
        for first in (0..$count).step_by(QUERIES) {
            *$prefetcher = match $count - first {
                1 => apart($simd, #[inline(always)] || $work::<S, T, 1, 4>($simd, first, $($argument),*, *$prefetcher)),
                2 => apart($simd, #[inline(always)] || $work::<S, T, 2, 4>($simd, first, $($argument),*, *$prefetcher)),
                3 => apart($simd, #[inline(always)] || $work::<S, T, 3, 2>($simd, first, $($argument),*, *$prefetcher)),
                _ => apart($simd, #[inline(always)] || $work::<S, T, 4, 2>($simd, first, $($argument),*, *$prefetcher)),
            };
        }
    };
}

/// Puts a query's columns in the order in which [`scores`] loads those of a key.
#[inline(always)]
fn arrange<S: Simd, T: Stored>(query: &mut [f32]) {
    let in_runs = if T::ALTERNATES { query.len() - query.len() % (RUN * S::LEN) } else { 0 };
    for two in query[..in_runs].chunks_exact_mut(2 * S::LEN) {
        let mut before = [0.0; 2 * MAX_LEN];
        before[..two.len()].copy_from_slice(two);
        for lane in 0..S::LEN {
            (two[lane], two[S::LEN + lane]) = (before[2 * lane], before[2 * lane + 1]);
        }
    }
}

/// Widens `V` vectors of a row. If `V` is even they come two at a time, and so may alternate.
#[inline(always)]
fn widen<S: Simd, T: Stored, const V: usize>(simd: S, row: &[T]) -> [S::Vector; V] {
    let (row, mut vectors) = (&row[..V * S::LEN], [S::Vector::splat(simd, 0.0); V]);
    for v in (0..V - V % 2).step_by(2) {
        [vectors[v], vectors[v + 1]] = T::load_two(simd, &row[v * S::LEN..]);
    }
    if V % 2 == 1 {
        vectors[V - 1] = T::load(simd, &row[(V - 1) * S::LEN..]);
    }
    vectors
}

#[inline(always)]
fn scores<S: Simd, T: Stored>(
    simd: S,
    keys: KeyRows<T>,
    queries: &[f32],
    out: &mut [f32],
    prefetcher: &mut StreamPrefetcher,
) {
    #[inline(always)]
    fn all<S: Simd, T: Stored, const Q: usize, const K: usize>(
        simd: S,
        first: usize,
        keys: KeyRows<T>,
        queries: &[f32],
        out: &mut [f32],
        mut prefetcher: StreamPrefetcher,
    ) -> StreamPrefetcher {
        let columns = keys.columns;
        let (width, queries) = (width::<S>(), &queries[first * columns..][..Q * columns]);
        let count = out.len() / width;
        for key in (0..count - count % K).step_by(K) {
            let out = &mut out[key * width + first..];
            dots::<S, T, Q, K>(simd, keys, key, queries, out, &mut prefetcher);
        }
        for key in count - count % K..count {
            let out = &mut out[key * width + first..];
            dots::<S, T, Q, 1>(simd, keys, key, queries, out, &mut prefetcher);
        }
        prefetcher
    }
    by_queries!(simd, prefetcher, queries.len() / keys.columns, all(keys, queries, out));
}

/// The dot products of `Q` queries with `K` keys, from `first_key` on.
#[inline(always)]
fn dots<S: Simd, T: Stored, const Q: usize, const K: usize>(
    simd: S,
    keys: KeyRows<T>,
    first_key: usize,
    queries: &[f32],
    out: &mut [f32],
    prefetcher: &mut StreamPrefetcher,
) {
    let (len, zero) = (S::LEN, S::Vector::splat(simd, 0.0));
    let columns = keys.columns;
    let (mut key_rows, mut query_rows) = ([keys.row(first_key); K], [&queries[..columns]; Q]);
    for k in 0..K {
        key_rows[k] = keys.row(first_key + k);
    }
    for q in 0..Q {
        query_rows[q] = &queries[q * columns..][..columns];
    }
    let (keys, queries, mut sums) = (key_rows, query_rows, [[zero; Q]; K]);
    // Each iteration takes several vectors, so that the loop and the prefetching cost little beside
    // the products.
    let mut column = 0;
    while columns - column >= RUN * len {
        prefetcher.follow(simd, K * RUN * len * size_of::<T>());
        let (mut keys, mut queries) = (keys, queries);
        keys.iter_mut().for_each(|key| *key = &key[column..][..RUN * len]);
        queries.iter_mut().for_each(|query| *query = &query[column..][..RUN * len]);
        for two in 0..RUN / 2 {
            terms::<S, T, Q, K, 2>(simd, keys, queries, 2 * two * len, &mut sums);
        }
        column += RUN * len;
    }
    while columns - column >= len {
        prefetcher.follow(simd, K * len * size_of::<T>());
        terms::<S, T, Q, K, 1>(simd, keys, queries, column, &mut sums);
        column += len;
    }
    for k in 0..K {
        let out = &mut out[k * width::<S>()..][..Q];
        for q in 0..Q {
            out[q] = sums[k][q].reduce_sum();
        }
        for rest in columns - columns % len..columns {
            for q in 0..Q {
                out[q] += keys[k][rest].wide() * queries[q][rest];
            }
        }
    }
}

/// Adds the products of `V` vectors of columns, from `column` on.
#[inline(always)]
fn terms<S: Simd, T: Stored, const Q: usize, const K: usize, const V: usize>(
    simd: S,
    keys: [&[T]; K],
    queries: [&[f32]; Q],
    column: usize,
    sums: &mut [[S::Vector; Q]; K],
) {
    let len = S::LEN;
    let mut vectors = [[S::Vector::splat(simd, 0.0); V]; K];
    for k in 0..K {
        vectors[k] = widen(simd, &keys[k][column..]);
    }
    for v in 0..V {
        for q in 0..Q {
            let query =
                S::Vector::from_slice(simd, &queries[q][column..][..V * len][v * len..][..len]);
            for k in 0..K {
                sums[k][q] = vectors[k][v].mul_add(query, sums[k][q]);
            }
        }
    }
}

/// The weights of some neighbouring queries, within those of their tile.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    /// As `[key][lane]`.
    pub(super) tile: &'a [f32],
    /// The lane of the first query.
    pub(super) lane: usize,
}

/// A [`Blend`] as plain numbers, so that each query's can be read alone.
#[derive(Clone, Copy)]
pub(super) struct BlendFactors<F> {
    pub(super) keep: F,
    pub(super) take: F,
}

impl BlendFactors<[f32; MAX_WIDTH]> {
    #[inline(always)]
    pub(super) fn new<S: Simd>(blend: Blend<S>) -> Self {
        let mut factors = Self { keep: [0.0; MAX_WIDTH], take: [0.0; MAX_WIDTH] };
        store::<S>(blend.keep, &mut factors.keep);
        store::<S>(blend.take, &mut factors.take);
        factors
    }
}

#[inline(always)]
fn weighted<S: Simd, T: Stored>(
    simd: S,
    values: KeyRows<T>,
    weights: Weights,
    sums: &mut [f32],
    blend: Blend<S>,
    prefetcher: &mut StreamPrefetcher,
) {
    #[inline(always)]
    fn all<S: Simd, T: Stored, const Q: usize, const V: usize>(
        simd: S,
        first: usize,
        values: KeyRows<T>,
        Weights { tile, lane }: Weights,
        sums: &mut [f32],
        factors: &BlendFactors<[f32; MAX_WIDTH]>,
        mut prefetcher: StreamPrefetcher,
    ) -> StreamPrefetcher {
        let (len, columns, lane) = (S::LEN, values.columns, lane + first);
        let sums = &mut sums[first * columns..][..Q * columns];
        let (keep, take) = (&factors.keep[lane..][..Q], &factors.take[lane..][..Q]);
        let (weights, blend) = (Weights { tile, lane }, BlendFactors { keep, take });
        let mut column = 0;
        while column + V * len <= columns {
            strip::<S, T, Q, V>(simd, values, column, weights, sums, blend, &mut prefetcher);
            column += V * len;
        }
        while column + len <= columns {
            strip::<S, T, Q, 1>(simd, values, column, weights, sums, blend, &mut prefetcher);
            column += len;
        }
        for rest in column..columns {
            for q in 0..Q {
                let rows = tile.chunks_exact(width::<S>()).enumerate();
                let sum: f32 =
                    rows.map(|(key, lanes)| lanes[lane + q] * values.row(key)[rest].wide()).sum();
                sums[q * columns + rest] = sums[q * columns + rest] * keep[q] + sum * take[q];
            }
        }
        prefetcher
    }
    let (count, factors) = (sums.len() / values.columns, BlendFactors::new(blend));
    by_queries!(simd, prefetcher, count, all(values, weights, sums, &factors));
}

/// Computes one strip of the weighted sums of `Q` queries: `V` vectors of columns, from `column`
/// on.
#[inline(always)]
fn strip<S: Simd, T: Stored, const Q: usize, const V: usize>(
    simd: S,
    KeyRows { elements, starts, columns }: KeyRows<T>,
    column: usize,
    Weights { tile, lane }: Weights,
    out: &mut [f32],
    BlendFactors { keep, take }: BlendFactors<&[f32]>,
    prefetcher: &mut StreamPrefetcher,
) {
    let (len, zero) = (S::LEN, S::Vector::splat(simd, 0.0));
    let mut sums = [[zero; V]; Q];
    // With this end, one comparison shows that a row's strip is within the memory.
    let elements = &elements[column..];
    let strips = elements[V * len - 1..].len();
    for (weights, &start) in tile.chunks_exact(width::<S>()).zip(starts) {
        prefetcher.follow(simd, V * len * size_of::<T>());
        assert!(start < strips);
        let (weights, row) = (&weights[lane..lane + Q], &elements[start..][..V * len]);
        let vectors = widen::<S, T, V>(simd, row);
        for q in 0..Q {
            let weight = S::Vector::splat(simd, weights[q]);
            for v in 0..V {
                sums[q][v] = vectors[v].mul_add(weight, sums[q][v]);
            }
        }
    }
    for q in 0..Q {
        for v in (0..V - V % 2).step_by(2).filter(|_| T::ALTERNATES) {
            (sums[q][v], sums[q][v + 1]) = sums[q][v].interleave(sums[q][v + 1]);
        }
        for v in 0..V {
            let out = &mut out[q * columns + column + v * len..][..len];
            let kept = S::Vector::from_slice(simd, out) * S::Vector::splat(simd, keep[q]);
            sums[q][v].mul_add(S::Vector::splat(simd, take[q]), kept).store_slice(out);
        }
    }
}
