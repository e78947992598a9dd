//! The products of the decode kernel, which stream keys and values through the registers.
// Indexed loops over arrays of constant length unroll, and keep the vectors in registers.
#![allow(clippy::needless_range_loop)]

use super::{
    ahead::Ahead,
    isa::{MAX_WIDTH, width},
    math::{Blend, apart, store},
    simd::{Simd, Vector},
    stored::Stored,
};

/// The most queries that share one read of a key or a value.
pub(super) const QUERIES: usize = 4;
/// Vectors of a key that a dot product takes at once.
const RUN: usize = 4;

/// Calls `$work::<S, T, QUERIES, OTHERS>(simd, first, ..., ahead)` on all of `$count` queries, a few at a
/// time. `QUERIES × OTHERS` sums fit in the registers.
macro_rules! by_queries {
    ($simd:ident, $ahead:ident, $count:expr, $work:ident($($argument:expr),*)) => {
        for first in (0..$count).step_by(QUERIES) {
            *$ahead = match $count - first {
                1 => apart($simd, #[inline(always)] || $work::<S, T, 1, 4>($simd, first, $($argument),*, *$ahead)),
                2 => apart($simd, #[inline(always)] || $work::<S, T, 2, 4>($simd, first, $($argument),*, *$ahead)),
                3 => apart($simd, #[inline(always)] || $work::<S, T, 3, 2>($simd, first, $($argument),*, *$ahead)),
                _ => apart($simd, #[inline(always)] || $work::<S, T, 4, 2>($simd, first, $($argument),*, *$ahead)),
            };
        }
    };
}

/// `out[key][query] = keys[key] · queries[query]`, for each key that `out` has a row for.
#[inline(always)]
pub(super) fn scores<S: Simd, T: Stored>(
    simd: S,
    (keys, columns): (&[T], usize),
    queries: &[f32],
    out: &mut [f32],
    ahead: &mut Ahead,
) {
    #[inline(always)]
    fn all<S: Simd, T: Stored, const Q: usize, const K: usize>(
        simd: S,
        first: usize,
        (keys, columns): (&[T], usize),
        (queries, out): (&[f32], &mut [f32]),
        mut ahead: Ahead,
    ) -> Ahead {
        let (width, queries) = (width::<S>(), &queries[first * columns..][..Q * columns]);
        let count = out.len() / width;
        for key in (0..count - count % K).step_by(K) {
            let (keys, out) = (&keys[key * columns..], &mut out[key * width + first..]);
            dots::<S, T, Q, K>(simd, (keys, columns), (queries, out), &mut ahead);
        }
        for key in count - count % K..count {
            let (keys, out) = (&keys[key * columns..], &mut out[key * width + first..]);
            dots::<S, T, Q, 1>(simd, (keys, columns), (queries, out), &mut ahead);
        }
        ahead
    }
    by_queries!(simd, ahead, queries.len() / columns, all((keys, columns), (queries, out)));
}

#[inline(always)]
fn dots<S: Simd, T: Stored, const Q: usize, const K: usize>(
    simd: S,
    (keys, columns): (&[T], usize),
    (queries, out): (&[f32], &mut [f32]),
    ahead: &mut Ahead,
) {
    let (len, zero) = (S::LEN, S::Vector::splat(simd, 0.0));
    let (mut key_rows, mut query_rows) = ([&keys[..columns]; K], [&queries[..columns]; Q]);
    for k in 0..K {
        key_rows[k] = &keys[k * columns..][..columns];
    }
    for q in 0..Q {
        query_rows[q] = &queries[q * columns..][..columns];
    }
    let (keys, queries, mut sums) = (key_rows, query_rows, [[zero; Q]; K]);
    // Several vectors a turn, so that the loop and the prefetching cost little beside the products.
    let mut column = 0;
    while columns - column >= RUN * len {
        terms::<S, T, Q, K, RUN>(simd, (keys, queries, column), &mut sums, ahead);
        column += RUN * len;
    }
    while columns - column >= len {
        terms::<S, T, Q, K, 1>(simd, (keys, queries, column), &mut sums, ahead);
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
    (keys, queries, column): ([&[T]; K], [&[f32]; Q], usize),
    sums: &mut [[S::Vector; Q]; K],
    ahead: &mut Ahead,
) {
    let len = S::LEN;
    ahead.follow(simd, K * V * len * size_of::<T>());
    for v in 0..V {
        let mut vectors = [S::Vector::splat(simd, 0.0); K];
        for k in 0..K {
            vectors[k] = T::load(simd, &keys[k][column..][..V * len][v * len..][..len]);
        }
        for q in 0..Q {
            let query =
                S::Vector::from_slice(simd, &queries[q][column..][..V * len][v * len..][..len]);
            for k in 0..K {
                sums[k][q] = vectors[k].mul_add(query, sums[k][q]);
            }
        }
    }
}

/// Blends `Σ_key weights[key][lane] · values[key]` into `sums[query]`, where the lanes of the queries
/// start at `lane`.
#[inline(always)]
pub(super) fn weighted<S: Simd, T: Stored>(
    simd: S,
    (values, columns): (&[T], usize),
    (weights, lane): (&[f32], usize),
    (sums, blend): (&mut [f32], Blend<S>),
    ahead: &mut Ahead,
) {
    #[inline(always)]
    fn all<S: Simd, T: Stored, const Q: usize, const V: usize>(
        simd: S,
        first: usize,
        (values, columns): (&[T], usize),
        (weights, lane): (&[f32], usize),
        (sums, factors): (&mut [f32], &[[f32; MAX_WIDTH]; 2]),
        mut ahead: Ahead,
    ) -> Ahead {
        let (len, weights) = (S::LEN, (weights, lane + first));
        let sums = &mut sums[first * columns..][..Q * columns];
        let blend @ [keep, take] = [&factors[0][weights.1..][..Q], &factors[1][weights.1..][..Q]];
        let mut column = 0;
        while column + V * len <= columns {
            strip::<S, T, Q, V>(
                simd,
                (values, columns, column),
                weights,
                (sums, blend),
                &mut ahead,
            );
            column += V * len;
        }
        while column + len <= columns {
            strip::<S, T, Q, 1>(
                simd,
                (values, columns, column),
                weights,
                (sums, blend),
                &mut ahead,
            );
            column += len;
        }
        for rest in column..columns {
            for q in 0..Q {
                let rows = weights.0.chunks_exact(width::<S>()).zip(values.chunks_exact(columns));
                let sum: f32 =
                    rows.map(|(lanes, row)| lanes[weights.1 + q] * row[rest].wide()).sum();
                sums[q * columns + rest] = sums[q * columns + rest] * keep[q] + sum * take[q];
            }
        }
        ahead
    }
    let (count, mut factors) = (sums.len() / columns, [[0.0; MAX_WIDTH]; 2]);
    store::<S>(blend.keep, &mut factors[0]);
    store::<S>(blend.take, &mut factors[1]);
    by_queries!(simd, ahead, count, all((values, columns), (weights, lane), (sums, &factors)));
}

/// `V` vectors of columns, from `column` on, of the sums of `Q` queries.
#[inline(always)]
fn strip<S: Simd, T: Stored, const Q: usize, const V: usize>(
    simd: S,
    (values, columns, column): (&[T], usize, usize),
    (weights, lane): (&[f32], usize),
    (out, [keep, take]): (&mut [f32], [&[f32]; 2]),
    ahead: &mut Ahead,
) {
    let (len, zero) = (S::LEN, S::Vector::splat(simd, 0.0));
    let mut sums = [[zero; V]; Q];
    let mut rows = &values[..weights.len() / width::<S>() * columns];
    for weights in weights.chunks_exact(width::<S>()) {
        ahead.follow(simd, V * len * size_of::<T>());
        let row;
        (row, rows) = rows.split_at(columns);
        let (weights, row) = (&weights[lane..lane + Q], &row[column..column + V * len]);
        let mut vectors = [zero; V];
        for v in 0..V {
            vectors[v] = T::load(simd, &row[v * len..][..len]);
        }
        for q in 0..Q {
            let weight = S::Vector::splat(simd, weights[q]);
            for v in 0..V {
                sums[q][v] = vectors[v].mul_add(weight, sums[q][v]);
            }
        }
    }
    for q in 0..Q {
        for v in 0..V {
            let out = &mut out[q * columns + column + v * len..][..len];
            let kept = S::Vector::from_slice(simd, out) * S::Vector::splat(simd, keep[q]);
            sums[q][v].mul_add(S::Vector::splat(simd, take[q]), kept).store_slice(out);
        }
    }
}
