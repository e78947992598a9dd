//! The online softmax of one tile over one chunk of keys.
#![allow(clippy::needless_range_loop)]

use super::{
    functions::exp,
    isa::{MAX_WIDTH, PAIR, VECTORS, width},
    math::{self, Lanes, Strips, load, put, splat, store, vectors},
    simd::{Simd, Vector},
    tile::Sight,
};
use crate::{
    interval::{Interval, Packed},
    kernel::PARTIAL,
};

/// Rows of a tile's running state before its weighted sum of values: the maximum and the total.
pub(super) const STATISTICS: usize = PARTIAL;

/// Makes `state` that of a tile that has seen no key, but has seen each lane's sink, if any.
pub(super) fn reset(state: &mut [f32], width: usize, sinks: impl Iterator<Item = f32>) {
    state.fill(0.0);
    // Finite, so that a hidden score minus it is -inf and not NaN. No real score is lower.
    state[..width].fill(f32::MIN);
    for (lane, sink) in sinks.enumerate().filter(|&(_, sink)| sink != f32::NEG_INFINITY) {
        (state[lane], state[width + lane]) = (sink, 1.0);
    }
}

/// What a lane's sums must be divided by, and its log-sum-exp.
pub(super) fn conclude(state: &[f32], width: usize, lane: usize) -> (f32, f32) {
    match (state[lane], state[width + lane]) {
        (_, 0.0) => (1.0, f32::NEG_INFINITY),
        (max, total) => (total, max + total.ln()),
    }
}

/// Turns `scores` into weights under the new maximum, and updates the [`STATISTICS`]. Returns the
/// factor that brings earlier sums under that maximum. `meanwhile` is told of the rows as they go.
#[inline(always)]
pub(super) fn weigh<S: Simd>(
    simd: S,
    scores: &mut [f32],
    statistics: &mut [f32],
    mut meanwhile: impl FnMut(usize),
) -> Lanes<S> {
    #[inline(always)]
    fn weigh_rows<S: Simd, const N: usize>(
        simd: S,
        scores: &mut [f32],
        max: Lanes<S>,
        total: &mut Lanes<S>,
        meanwhile: &mut impl FnMut(usize),
    ) {
        for scores in scores.chunks_exact_mut(N * S::LEN) {
            meanwhile(N / VECTORS);
            let mut weights = vectors::<S, N>(simd, scores);
            for i in 0..N {
                weights[i] = weights[i] - max[i % VECTORS];
            }
            let weights = exp(simd, weights);
            for i in 0..N {
                total[i % VECTORS] = total[i % VECTORS] + weights[i];
            }
            put::<S, N>(weights, scores);
        }
    }

    let (maxima, totals) = statistics.split_at_mut(width::<S>());
    let (before, paired) = (load(simd, maxima), scores.len() - scores.len() % (2 * width::<S>()));
    let (mut max, mut other) = (before, before);
    for pair in scores.chunks_exact(2 * width::<S>()) {
        let pair = vectors::<S, PAIR>(simd, pair);
        for i in 0..VECTORS {
            (max[i], other[i]) = (max[i].max(pair[i]), other[i].max(pair[VECTORS + i]));
        }
    }
    let odd = if paired < scores.len() { load(simd, &scores[paired..]) } else { before };
    let mut keep = before;
    for i in 0..VECTORS {
        max[i] = max[i].max(other[i]).max(odd[i]);
        keep[i] = keep[i] - max[i];
    }
    store::<S>(max, maxima);

    let (keep, mut total) = (exp(simd, keep), splat(simd, 0.0));
    math::apart(
        simd,
        #[inline(always)]
        || {
            let mut sum = splat(simd, 0.0);
            weigh_rows::<S, PAIR>(simd, scores, max, &mut sum, &mut meanwhile);
            weigh_rows::<S, VECTORS>(simd, &mut scores[paired..], max, &mut sum, &mut meanwhile);
            total = sum;
        },
    );
    math::merge(simd, total, keep, totals);
    keep
}

/// Neighbouring rows of a block's keys or values, in f32, both as they lie and in strips.
pub(super) struct Chunk<'a> {
    first: usize,
    columns: usize,
    values: &'a [f32],
    strips: Strips<'a>,
}

impl<'a> Chunk<'a> {
    #[inline(always)]
    pub(super) fn new<S: Simd, const ROWS: usize>(
        simd: S,
        (values, columns): (&'a [f32], usize),
        first: usize,
        scratch: &'a mut [f32],
    ) -> Self {
        Self {
            first,
            columns,
            values,
            strips: Strips::new::<S, ROWS>(simd, values, columns, scratch),
        }
    }

    #[inline(always)]
    pub(super) fn rows(&self, rows: Interval<Packed>) -> &[f32] {
        &self.values[(rows.start() - self.first) * self.columns..][..rows.len() * self.columns]
    }
}

/// `sums = sums · keep + Σ weights · rows`, where a hidden key's weight is 0.
///
/// Zero times NaN is NaN. So if a key that some lane must not see holds one, or an infinity, the
/// values are masked too. That is slow, and gives the same bits.
#[inline(always)]
pub(super) fn add_weighted<S: Simd, const ROWS: usize>(
    simd: S,
    (sight, keys): (&Sight, Interval<Packed>),
    (chunk, weights): (&Chunk, &[f32]),
    keep: Lanes<S>,
    sums: &mut [f32],
) {
    let (columns, rows) = (chunk.columns, chunk.rows(keys));
    let mut finite = true;
    for edge in sight.edges(keys) {
        for value in &rows[edge.start * columns..edge.end * columns] {
            finite &= value.is_finite();
        }
    }
    if finite {
        let strips = (chunk.strips, keys.start() - chunk.first);
        return math::multiply_transposed::<S, ROWS>(simd, strips, weights, keep, sums);
    }
    for (column, out) in sums.chunks_exact_mut(width::<S>()).enumerate() {
        let mut sum = splat(simd, 0.0);
        for (index, weights) in weights.chunks_exact(width::<S>()).enumerate() {
            let mut value = [rows[index * columns + column]; MAX_WIDTH];
            sight.hide_key(simd, keys.start() + index, &mut value, 0.0);
            let (weights, value) = (load(simd, weights), load(simd, &value));
            for i in 0..VECTORS {
                sum[i] = value[i].mul_add(weights[i], sum[i]);
            }
        }
        math::merge(simd, sum, keep, out);
    }
}
