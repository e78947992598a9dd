//! The backward pass over one cell: some tiles of queries against some keys.
//!
//! The weights P are recomputed from the log-sum-exp. With δ = dO·O - dlse for each row,
//!
//! ```text
//! dP = dO Vᵀ    dS = P ∘ (dP - δ)    dQ = dS K    dK = dSᵀ Q    dV = Pᵀ dO
//! ```
//!
//! The first three have queries in the lanes, as the forward pass has. The last two sum over queries,
//! so they take a few tiles at once and have a head's columns in the lanes.
#![allow(clippy::needless_range_loop)]

use std::{ops::Range, sync::atomic::AtomicU32};

use fearless_simd::prelude::*;

use super::{
    Call,
    across::{Across, BAND, CHUNK},
    adjust::Spot,
    floats::Floats,
    functions::exp,
    isa::{VECTORS, Vectorised, width},
    math::{self, load, store},
    softmax::{self, Chunk},
    tile::Sight,
    workers::carve,
};
use crate::{
    Dimensions, Result,
    interval::{Interval, Packed},
    kernel::{Monitor, Unit},
};

/// Tiles whose weights are summed into the keys' gradients in one product.
const GROUP: usize = 4;

/// Rows of a tile's state before the gradient of its queries: the log-sum-exp and δ.
pub(super) const STATISTICS: usize = 2;

/// Values in one tile's state.
pub(super) fn state_len(call: &Call) -> usize {
    (STATISTICS + call.dims.head_dim) * call.tiling.width
}

/// In the order in which [`Cell`] carves them.
fn scratch_lens(call: &Call) -> [usize; 12] {
    let (Dimensions { head_dim, value_dim, .. }, width) = (call.dims, call.tiling.width);
    let [of_keys, of_values] = [head_dim, value_dim].map(|columns| columns.next_multiple_of(width));
    let (lanes, weights) = (BAND * width, GROUP * CHUNK * width);
    [
        lanes * head_dim,
        lanes * value_dim,
        lanes * of_keys,
        lanes * of_values,
        CHUNK * of_keys,
        CHUNK * of_values,
        weights,
        weights,
        CHUNK * width,
        CHUNK * head_dim,
        CHUNK * value_dim,
        CHUNK * head_dim,
    ]
}

pub(super) fn scratch_len(call: &Call) -> usize {
    scratch_lens(call).iter().sum()
}

/// What all the cells of a block have in common.
pub(super) struct Shared<'a> {
    pub(super) call: &'a Call<'a>,
    pub(super) keys: Floats<'a>,
    pub(super) values: Floats<'a>,
    pub(super) grad_out: Floats<'a>,
    pub(super) wants_q: bool,
    pub(super) bias: Option<&'a [AtomicU32]>,
    pub(super) monitor: Monitor<'a>,
}

pub(super) struct Cell<'a> {
    pub(super) shared: &'a Shared<'a>,
    /// The unit's number in the whole batch.
    pub(super) number: usize,
    pub(super) unit: &'a Unit<'a>,
    pub(super) tiles: Range<usize>,
    pub(super) keys: Interval<Packed>,
    /// Of the cell's tiles.
    pub(super) state: &'a mut [f32],
    /// The gradients of the cell's keys, and of its values.
    pub(super) sums: [Option<&'a mut [f32]>; 2],
}

/// What a cell holds for one band of tiles.
struct Band<'a> {
    shared: &'a Shared<'a>,
    unit: (usize, &'a Unit<'a>),
    tiles: Range<usize>,
    sights: [Sight; BAND],
    /// Q and dO, transposed.
    queries: &'a mut [f32],
    grads: &'a mut [f32],
    /// P and dS for a group of tiles, as `[tile][key of the chunk][lane]`.
    weights: &'a mut [f32],
    slopes: &'a mut [f32],
    /// The derivative of the softcap, for one tile.
    softcap: &'a mut [f32],
}

/// A chunk's keys and values.
type Keys<'a> = (Interval<Packed>, &'a Chunk<'a>, &'a [f32]);

impl Vectorised for (Cell<'_>, &mut [f32]) {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) -> Result<()> {
        let (Cell { shared, number, unit, tiles, keys, state, sums: [of_k, of_v] }, scratch) = self;
        let (call, Dimensions { head_dim, value_dim, .. }) = (shared.call, shared.call.dims);
        let [queries, grads, q_panels, grad_panels, k_partial, v_partial, rest @ ..] =
            carve(scratch, scratch_lens(call));
        let [weights, slopes, softcap, wide_keys, wide_values, strips] = rest;
        k_partial.fill(0.0);
        v_partial.fill(0.0);
        let mut across = [
            of_k.map(|sums| Across {
                columns: head_dim,
                panels: q_panels,
                partial: k_partial,
                sums,
            }),
            of_v.map(|sums| Across {
                columns: value_dim,
                panels: grad_panels,
                partial: v_partial,
                sums,
            }),
        ];
        let sights = [Sight::blind(); BAND];
        let mut band = Band {
            shared,
            unit: (number, unit),
            tiles: 0..0,
            sights,
            queries,
            grads,
            weights,
            slopes,
            softcap,
        };

        for (first, state) in
            tiles.clone().step_by(BAND).zip(state.chunks_mut(BAND * state_len(call)))
        {
            let span = band.load::<S>(
                first..tiles.end.min(first + BAND),
                keys,
                &mut across,
                [wide_keys, wide_values],
            );
            for start in (span.start()..span.end()).step_by(CHUNK) {
                let chunk = Interval::new(start, start + CHUNK).intersect(span);
                let rows = unit.rows.start + start..unit.rows.start + chunk.end();
                let k = shared.keys.widen(rows.start * head_dim..rows.end * head_dim, wide_keys);
                let k = Chunk::new::<S, ROWS>(simd, (k, head_dim), start, strips);
                let v =
                    shared.values.widen(rows.start * value_dim..rows.end * value_dim, wide_values);
                for first in (0..band.tiles.len()).step_by(GROUP) {
                    let group = first..band.tiles.len().min(first + GROUP);
                    band.group::<S, ROWS>(simd, group, (chunk, &k, v), state, &mut across);
                }
                for across in across.iter_mut().flatten() {
                    across.flush::<S>(start - keys.start()..chunk.end() - keys.start());
                }
            }
            (shared.monitor)(call.tiling.pairs(band.tiles.clone(), unit.ranges, keys))?;
        }
        Ok(())
    }
}

impl Band<'_> {
    /// Takes on `tiles`, and returns the span of what they see among `keys`.
    #[inline(always)]
    fn load<S: Simd>(
        &mut self,
        tiles: Range<usize>,
        keys: Interval<Packed>,
        across: &mut [Option<Across>; 2],
        [q_row, grad_row]: [&mut [f32]; 2],
    ) -> Interval<Packed> {
        let (&Shared { call, grad_out, .. }, (number, unit)) = (self.shared, self.unit);
        let mut span = Interval::default();
        for (tile, sight) in tiles.clone().zip(&mut self.sights) {
            *sight = Sight::new(&call.tiling, tile, unit.ranges, keys);
            span = span.hull(sight.any);
        }
        let queries = self.queries.chunks_exact_mut(call.dims.head_dim * width::<S>());
        let transposed =
            queries.zip(self.grads.chunks_exact_mut(call.dims.value_dim * width::<S>()));
        for (index, (queries, grads)) in
            transposed.take(if span.is_empty() { 0 } else { tiles.len() }).enumerate()
        {
            let tile = (number, tiles.start + index, &self.sights[index]);
            call.tiling.transpose((call.q, call.options.scale), tile, queries, q_row);
            call.tiling.transpose((grad_out, 1.0), tile, grads, grad_row);
            for (across, transposed) in across.iter_mut().zip([queries, grads]) {
                if let Some(across) = across {
                    across.load::<S>(index, transposed);
                }
            }
        }
        self.tiles = tiles;
        span
    }

    /// All five products, for a group of the band's tiles.
    #[inline(always)]
    fn group<S: Simd, const ROWS: usize>(
        &mut self,
        simd: S,
        group: Range<usize>,
        (chunk, k, v): Keys,
        state: &mut [f32],
        across: &mut [Option<Across>; 2],
    ) {
        let mut seen = [Interval::default(); GROUP];
        for (seen, sight) in seen.iter_mut().zip(&self.sights[group.clone()]) {
            *seen = sight.within(chunk);
        }
        let hull = seen.into_iter().fold(Interval::default(), Interval::hull);
        if hull.is_empty() {
            return;
        }
        let rows =
            |keys: Interval<Packed>| keys.start() - chunk.start()..keys.end() - chunk.start();
        let len = state_len(self.shared.call);
        for (place, index) in group.clone().enumerate() {
            let offset = |row: usize| (place * CHUNK + row) * width::<S>();
            let values = |keys| offset(rows(keys).start)..offset(rows(keys).end);
            // The products across the group run over its hull, with zeros where a tile is blind.
            let seen = seen[place];
            if seen != hull {
                self.weights[values(hull)].fill(0.0);
                self.slopes[values(hull)].fill(0.0);
            }
            if !seen.is_empty() {
                let v = &v[rows(seen).start * self.shared.call.dims.value_dim..];
                self.tile::<S, ROWS>(
                    simd,
                    index,
                    (seen, k, v),
                    values(seen),
                    &mut state[index * len..][..len],
                );
            }
        }
        for (across, factors) in across.iter_mut().zip([&*self.slopes, &*self.weights]) {
            if let Some(across) = across {
                across.multiply::<S, ROWS>(simd, factors, group.clone(), rows(hull));
            }
        }
    }

    /// Leaves one tile's P and dS at `place`, and adds to its dQ.
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(
        &mut self,
        simd: S,
        index: usize,
        (seen, k, v): Keys,
        place: Range<usize>,
        state: &mut [f32],
    ) {
        let (call, sight) = (self.shared.call, &self.sights[index]);
        let (q_len, grad_len) =
            (call.dims.head_dim * width::<S>(), call.dims.value_dim * width::<S>());
        let (weights, slopes) = (&mut self.weights[place.clone()], &mut self.slopes[place]);
        let (statistics, of_queries) = state.split_at_mut(STATISTICS * width::<S>());
        let spot = Spot::new(call, self.unit, self.tiles.start + index, seen);

        math::multiply::<S, ROWS>(
            simd,
            k.rows(seen),
            &self.queries[index * q_len..][..q_len],
            weights,
        );
        math::multiply::<S, ROWS>(simd, v, &self.grads[index * grad_len..][..grad_len], slopes);
        spot.adjust(simd, weights, self.softcap);
        spot.drop_out(simd, slopes);
        differentiate(simd, statistics, weights, slopes);
        spot.drop_out(simd, weights);
        sight.hide(simd, seen, weights, 0.0);
        sight.hide(simd, seen, slopes, 0.0);
        if let Some(sums) = self.shared.bias {
            spot.add_to_bias(slopes, sums);
        }
        if call.options.softcap.is_some() {
            slopes.iter_mut().zip(&*self.softcap).for_each(|(slope, inner)| *slope *= inner);
            sight.hide(simd, seen, slopes, 0.0);
        }
        if self.shared.wants_q {
            let all = math::splat(simd, 1.0);
            softmax::add_weighted::<S, ROWS>(simd, (sight, seen), (k, slopes), all, of_queries);
        }
    }
}

/// Turns scores into weights, and the gradients of the weights into those of the scores.
#[inline(always)]
fn differentiate<S: Simd>(simd: S, statistics: &[f32], weights: &mut [f32], slopes: &mut [f32]) {
    let width = width::<S>();
    let (lse, delta) = (load(simd, statistics), load(simd, &statistics[width..]));
    for (weights, slopes) in weights.chunks_exact_mut(width).zip(slopes.chunks_exact_mut(width)) {
        let (mut weight, mut slope) = (load(simd, weights), load(simd, slopes));
        for i in 0..VECTORS {
            weight[i] = exp(simd, weight[i] - lse[i]);
            slope[i] = weight[i] * (slope[i] - delta[i]);
        }
        store::<S>(weight, weights);
        store::<S>(slope, slopes);
    }
}
