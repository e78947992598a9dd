//! The online softmax of one tile over one key chunk.
#![allow(clippy::needless_range_loop)]

use super::{
    blocking::MAX_KEY_CHUNK,
    functions::{exp, scaled_exp},
    isa::{PAIR, VECTORS, width},
    math::{self, Blend, Lanes, load, splat, store, vectors},
    simd::{Simd, Vector},
};
use crate::spec::STATE_HEADER;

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
/// can keep prefetching. Only the first `USED` vectors of each row become weights.
#[inline(always)]
pub(super) fn weigh<S: Simd, const USED: usize>(
    simd: S,
    scores: &mut [f32],
    statistics: &mut [f32],
    mut on_rows: impl FnMut(usize),
) -> Blend<S> {
    #[inline(always)]
    fn weigh_rows<S: Simd, const USED: usize, const N: usize>(
        simd: S,
        scores: &mut [f32],
        max: Lanes<S>,
        total: &mut Lanes<S>,
        on_rows: &mut impl FnMut(usize),
    ) {
        let start = |i: usize| i / USED * width::<S>() + i % USED * S::LEN;
        for scores in scores.chunks_exact_mut(N / USED * width::<S>()) {
            on_rows(N / USED);
            let mut weights = [max[0]; N];
            for i in 0..N {
                weights[i] =
                    S::Vector::from_slice(simd, &scores[start(i)..][..S::LEN]) - max[i % USED];
            }
            let weights = scaled_exp(simd, weights, HEADROOM.recip());
            for i in 0..N {
                total[i % USED] = total[i % USED] + weights[i];
                weights[i].store_slice(&mut scores[start(i)..][..S::LEN]);
            }
        }
    }

    let (maxima, totals) = statistics.split_at_mut(width::<S>());
    let (before, paired) = (load(simd, maxima), scores.len() - scores.len() % (2 * width::<S>()));
    let (mut max, mut other) = (before, before);
    for pair in scores.chunks_exact(2 * width::<S>()) {
        let pair = vectors::<S, PAIR>(simd, pair);
        for i in 0..USED {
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
            let done = scores.len() - scores.len() % (PAIR / USED * width::<S>());
            weigh_rows::<S, USED, PAIR>(simd, scores, max, &mut sum, &mut on_rows);
            weigh_rows::<S, USED, USED>(simd, &mut scores[done..], max, &mut sum, &mut on_rows);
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
