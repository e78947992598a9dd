//! Applies the score options to one tile's scores for a key chunk. An option that is off costs one
//! branch for each tile and chunk.

use std::hint::select_unpredictable;

use super::{
    bias::BiasSums,
    functions::tanh,
    isa::{MAX_WIDTH, PAIR, VECTORS, width},
    math::{apart, load, put, store, vectors},
    params::{CpuParams, HeadBlock},
    simd::{Simd, Vector},
};
use crate::spec::{Interval, Packed};

/// Which queries and keys a tile of scores, `[key][lane]`, belongs to.
#[derive(Clone, Copy)]
pub(super) struct ScoreTile<'a> {
    params: &'a CpuParams<'a>,
    kv_head: usize,
    tile: usize,
    /// The keys' global positions, if any option uses them.
    keys: &'a [u32],
}

impl<'a> ScoreTile<'a> {
    #[inline(always)]
    pub(super) fn new(head: HeadBlock<'a>, tile: usize, keys: Interval<Packed>) -> Self {
        let keys = head.head_rows.positions.get(keys.start()..keys.end()).unwrap_or_default();
        Self { params: head.params, kv_head: head.kv_head, tile, keys }
    }

    #[inline(always)]
    fn lanes(&self) -> impl Iterator<Item = (usize, [usize; 3])> {
        self.params.tiling.queries(self.kv_head, self.tile).enumerate()
    }

    /// Applies the softcap, the bias and ALiBi to `scores`. If `derivatives` is not empty, it
    /// receives the softcap's derivative at each score.
    #[inline(always)]
    pub(super) fn adjust<S: Simd>(
        &self,
        simd: S,
        scores: &mut [f32],
        bias: &[f32],
        derivatives: &mut [f32],
    ) {
        let (options, width) = (self.params.options, width::<S>());
        if let Some(cap) = options.softcap {
            let paired = scores.len() - scores.len() % (2 * width);
            apart(
                simd,
                #[inline(always)]
                || {
                    softcap::<S, PAIR>(simd, cap, scores, derivatives);
                    let derivatives = derivatives.get_mut(paired..).unwrap_or_default();
                    softcap::<S, VECTORS>(simd, cap, &mut scores[paired..], derivatives);
                },
            );
        }
        scores.iter_mut().zip(bias).for_each(|(score, term)| *score += term);
        if let Some(alibi) = &options.alibi {
            let (mut slopes, mut places) = ([0.0; MAX_WIDTH], [0i32; MAX_WIDTH]);
            for (lane, query) in self.lanes() {
                let (slope, place) = alibi.query(query);
                (slopes[lane], places[lane]) = (-slope, place);
            }
            apart(
                simd,
                #[inline(always)]
                || add_alibi(simd, slopes, places, self.keys, scores),
            );
        }
    }

    /// Zeroes the weights that dropout drops, and scales up the rest.
    #[inline(always)]
    pub(super) fn drop_out<S: Simd>(&self, simd: S, weights: &mut [f32]) {
        let Some(dropout) = &self.params.options.dropout else { return };
        let (mut first, mut second, len) = ([0; MAX_WIDTH], [0; MAX_WIDTH], S::LEN);
        for (lane, query) in self.lanes() {
            [first[lane], second[lane]] = dropout.query(query);
        }
        for (row, &key) in weights.chunks_exact_mut(width::<S>()).zip(self.keys) {
            for (i, vector) in row.chunks_exact_mut(len).enumerate() {
                let (first, second) = (&first[i * len..][..len], &second[i * len..][..len]);
                let kept = S::Vector::from_fn(
                    simd,
                    #[inline(always)]
                    |lane| {
                        let drops = dropout.drops([first[lane], second[lane]], key);
                        select_unpredictable(drops, 0.0, vector[lane] * dropout.boost)
                    },
                );
                kept.store_slice(vector);
            }
        }
    }

    /// Adds dS to the gradient of the bias. No other thread may be working on the same keys.
    #[inline(always)]
    pub(super) fn add_to_bias(&self, gradients: &[f32], sums: &BiasSums) {
        let Some(dense) = &self.params.given.bias else { return };
        for (lane, query) in self.lanes() {
            let first = dense.gradient_start(query);
            for (row, &key) in gradients.chunks_exact(self.params.tiling.width).zip(self.keys) {
                sums.add(first + key as usize, row[lane]);
            }
        }
    }
}

/// Adds each lane's slope times the distance from its query's key position, in `places`, to each
/// key. The `slopes` must already be negated.
#[inline(always)]
fn add_alibi<S: Simd>(
    simd: S,
    slopes: [f32; MAX_WIDTH],
    places: [i32; MAX_WIDTH],
    keys: &[u32],
    scores: &mut [f32],
) {
    let slopes = load(simd, &slopes);
    for (row, &key) in scores.chunks_exact_mut(width::<S>()).zip(keys) {
        let mut lanes = load(simd, row);
        for (i, lanes) in lanes.iter_mut().enumerate() {
            let distance = S::Vector::from_fn(
                simd,
                #[inline(always)]
                |lane| (places[i * S::LEN + lane].wrapping_sub(key as i32) as f32).abs(),
            );
            *lanes = slopes[i].mul_add(distance, *lanes);
        }
        store::<S>(lanes, row);
    }
}

/// Applies the softcap to `scores`, `N` vectors at a time, and leaves any remainder alone. If
/// `derivatives` is not empty, it receives the derivative at each score.
#[inline(always)]
fn softcap<S: Simd, const N: usize>(
    simd: S,
    cap: f32,
    scores: &mut [f32],
    derivatives: &mut [f32],
) {
    let mut derivatives = derivatives.chunks_exact_mut(N * S::LEN);
    for scores in scores.chunks_exact_mut(N * S::LEN) {
        let mut squashed = tanh(simd, vectors::<S, N>(simd, scores), cap.recip());
        let mut capped = squashed;
        for vector in &mut capped {
            *vector = *vector * S::Vector::splat(simd, cap);
        }
        put::<S, N>(capped, scores);
        if let Some(derivatives) = derivatives.next() {
            for vector in &mut squashed {
                let negative = *vector * S::Vector::splat(simd, -1.0);
                *vector = negative.mul_add(*vector, S::Vector::splat(simd, 1.0));
            }
            put::<S, N>(squashed, derivatives);
        }
    }
}
