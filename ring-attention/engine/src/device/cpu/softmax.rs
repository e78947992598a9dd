//! The online softmax of one tile over one chunk of keys.
#![allow(clippy::needless_range_loop)]

use super::{
    blocking::MAX_CHUNK,
    functions::{exp, scaled_exp},
    isa::{MAX_WIDTH, PAIR, VECTORS, width},
    mask::TileMask,
    math::{self, Blend, Lanes, Strips, load, put, splat, store, vectors},
    simd::{Simd, Vector},
    stored::StoredRows,
};
use crate::spec::{Interval, Packed, STATE_HEADER};

/// Rows of a tile's running state before its mean of the values: the maximum and the total.
pub(super) const STATISTICS: usize = STATE_HEADER;

/// A chunk's weights are divided by this, so that they add up to less than 1, and the sum of the
/// values under them cannot overflow.
const HEADROOM: f32 = MAX_CHUNK.next_power_of_two() as f32;

/// Makes `state` that of a tile that has seen no key.
pub(super) fn reset(state: &mut [f32], width: usize) {
    state.fill(0.0);
    // Finite, so that a hidden score minus it is -inf and not NaN. No real score is lower.
    state[..width].fill(f32::MIN);
}

/// Turns `scores` into weights under the new maximum, and updates the [`STATISTICS`]. Returns how the
/// values' sum under those weights joins the mean so far. `meanwhile` is told of the rows as they go.
#[inline(always)]
pub(super) fn weigh<S: Simd>(
    simd: S,
    scores: &mut [f32],
    statistics: &mut [f32],
    mut meanwhile: impl FnMut(usize),
) -> Blend<S> {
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
            weigh_rows::<S, PAIR>(simd, scores, max, &mut sum, &mut meanwhile);
            weigh_rows::<S, VECTORS>(simd, &mut scores[paired..], max, &mut sum, &mut meanwhile);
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

/// Neighbouring rows of a block's keys or values, in f32, both as they lie and in strips.
pub(super) struct KeyChunk<'a> {
    first: usize,
    columns: usize,
    values: &'a [f32],
    strips: Strips<'a>,
}

impl<'a> KeyChunk<'a> {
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

/// Blends `Σ weights · rows` into `sums`, where a hidden key's weight is 0.
///
/// Where that does not [hide](TileMask::zero_hides) a row, the rows are masked too. That is slow, and
/// gives the same bits.
#[inline(always)]
pub(super) fn add_weighted<S: Simd, const ROWS: usize>(
    simd: S,
    mask: &TileMask,
    (chunk, weights): (&KeyChunk, &[f32]),
    blend: Blend<S>,
    sums: &mut [f32],
) {
    let (columns, rows) = (chunk.columns, chunk.rows(mask.keys));
    if mask.zero_hides(StoredRows::contiguous(rows, columns)) {
        let strips = (chunk.strips, mask.keys.start() - chunk.first);
        return math::multiply_transposed::<S, ROWS>(simd, strips, weights, blend, sums);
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
