//! The online softmax of one tile over one key chunk.
#![allow(clippy::needless_range_loop)]

use super::{
    blocking::MAX_KEY_CHUNK,
    functions::{exp, scaled_exp},
    isa::{MAX_WIDTH, PAIR, VECTORS, width},
    mask::TileMask,
    math::{self, Blend, Lanes, Strips, load, put, splat, store, vectors},
    simd::{Simd, Vector},
    stored::StoredRows,
};
use crate::spec::{Interval, Packed, STATE_HEADER};

/// A tile's running state starts with this many rows, each with a value for every lane: the maximum
/// score and the total weight. The mean of the values follows.
pub(super) const STATISTICS: usize = STATE_HEADER;

/// A key chunk's weights are divided by this. They then add up to less than 1, so the weighted sum
/// of the values cannot overflow.
const HEADROOM: f32 = MAX_KEY_CHUNK.next_power_of_two() as f32;

/// Makes `state` that of a tile that has seen no key.
pub(super) fn reset(state: &mut [f32], width: usize) {
    state.fill(0.0);
    // The maximum starts finite, so that a hidden score minus it is -inf and not NaN. No real score
    // is lower.
    state[..width].fill(f32::MIN);
}

/// Turns `scores` into weights under the new maximum, and updates the [`STATISTICS`]. Returns the
/// blend that folds the weighted sum of the values into their mean so far.
///
/// `on_rows` is called with each count of rows that is about to be done, so that the decode kernel
/// can keep prefetching.
#[inline(always)]
pub(super) fn weigh<S: Simd>(
    simd: S,
    scores: &mut [f32],
    statistics: &mut [f32],
    mut on_rows: impl FnMut(usize),
) -> Blend<S> {
    #[inline(always)]
    fn weigh_rows<S: Simd, const N: usize>(
        simd: S,
        scores: &mut [f32],
        max: Lanes<S>,
        total: &mut Lanes<S>,
        on_rows: &mut impl FnMut(usize),
    ) {
        for scores in scores.chunks_exact_mut(N * S::LEN) {
            on_rows(N / VECTORS);
            let mut weights = vectors::<S, N>(simd, scores);
            for i in 0..N {
                weights[i] = weights[i] - max[i % VECTORS];
            }
            let weights = scaled_exp(simd, weights, HEADROOM.recip());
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
            weigh_rows::<S, PAIR>(simd, scores, max, &mut sum, &mut on_rows);
            weigh_rows::<S, VECTORS>(simd, &mut scores[paired..], max, &mut sum, &mut on_rows);
            total = sum;
        },
    );
    let (headroom, one) = (S::Vector::splat(simd, HEADROOM), S::Vector::splat(simd, 1.0));
    let (earlier, mut blend) = (load(simd, totals), Blend::add(simd));
    for i in 0..VECTORS {
        let kept = earlier[i] * keep[i];
        total[i] = total[i].mul_add(headroom, kept);
        // Only a lane that has seen no key has a total below 1.
        let divisor = one.max(total[i]);
        (blend.keep[i], blend.take[i]) = (kept / divisor, headroom / divisor);
    }
    store::<S>(total, totals);
    blend
}

/// The keys or the values of one key chunk in f32, both row by row and packed into [`Strips`].
pub(super) struct KeyChunk<'a> {
    /// The row of the K/V block at which the chunk starts.
    first: usize,
    columns: usize,
    values: &'a [f32],
    strips: Strips<'a>,
}

impl<'a> KeyChunk<'a> {
    #[inline(always)]
    pub(super) fn new<S: Simd, const ROWS: usize>(
        simd: S,
        values: &'a [f32],
        columns: usize,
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

/// Blends `Σ weights · rows` into `sums`, where a hidden key's weight is 0.
///
/// A weight of 0 does not [hide](TileMask::zero_hides) a row that holds a NaN or an infinity. In
/// that case a slower loop masks the rows too, and gives the same bits.
#[inline(always)]
pub(super) fn add_weighted<S: Simd, const ROWS: usize>(
    simd: S,
    mask: &TileMask,
    chunk: &KeyChunk,
    weights: &[f32],
    blend: Blend<S>,
    sums: &mut [f32],
) {
    let (columns, rows) = (chunk.columns, chunk.rows(mask.keys));
    if mask.zero_hides(StoredRows::contiguous(rows, columns)) {
        let skip = mask.keys.start() - chunk.first;
        return math::multiply_transposed::<S, ROWS>(
            simd,
            chunk.strips,
            skip,
            weights,
            blend,
            sums,
        );
    }
    for (column, out) in sums.chunks_exact_mut(width::<S>()).enumerate() {
        let mut sum = splat(simd, 0.0);
        for (index, weights) in weights.chunks_exact(width::<S>()).enumerate() {
            let mut value = [rows[index * columns + column]; MAX_WIDTH];
            mask.hide_key(simd, index, &mut value, 0.0);
            let (weights, value) = (load(simd, weights), load(simd, &value));
            for i in 0..VECTORS {
                sum[i] = value[i].mul_add(weights[i], sum[i]);
            }
        }
        blend.apply(simd, sum, out);
    }
}
