//! The backward pass over one cell: some tiles of queries against some keys.
//!
//! The weights P are recomputed from each row's [`Softmax`](crate::kernel::Softmax). With δ = dO·O - dlse for each row,
//!
//! ```text
//! dP = dO Vᵀ    dS = P ∘ (dP - δ)    dQ = dS K    dK = dSᵀ Q    dV = Pᵀ dO
//! ```
//!
//! A row's factor goes into its dO and δ, once, and not into each of its weights.
//!
//! The first three have queries in the lanes, as the forward pass has. The last two sum over queries,
//! so they take a few tiles at once and have a head's columns in the lanes.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::{
    bias::BiasSums,
    blocking::{Blocking, MAX_CHUNK, MAX_TILES},
    floats::FloatView,
    functions::exp,
    isa::{PAIR, VECTORS, Vectorised, width},
    kv_gradients::KvGradient,
    mask::{HiddenLanes, TileMask},
    math::{self, Blend, load, put, vectors},
    params::{CpuParams, HeadBlock},
    prefetch::{BlockPrefetcher, Region},
    score_options::ScoreTile,
    simd::Simd,
    softmax::{self, KeyChunk},
    tile::TileRanges,
    workers::carve,
};
use crate::{
    device::Monitor,
    error::Result,
    spec::{Dimensions, Interval, Packed},
};

/// Tiles whose weights are summed into the keys' gradients in one product.
const GROUP: usize = 4;

/// Rows of a tile's state before the gradient of its queries: the maximum, δ and the factor.
pub(super) const STATISTICS: usize = 3;

/// Values in one tile's state.
pub(super) fn state_len(params: &CpuParams) -> usize {
    (STATISTICS + params.dims.head_dim) * params.tiling.width
}

/// In the order in which [`QkBlock`] carves them.
pub(super) fn scratch_lens(
    params: &CpuParams,
    Blocking { chunk, tiles_per_block: band }: Blocking,
) -> [usize; 13] {
    let (Dimensions { head_dim, value_dim, .. }, width) = (params.dims, params.tiling.width);
    let [of_keys, of_values] = [head_dim, value_dim].map(|columns| columns.next_multiple_of(width));
    let (lanes, weights) = (band * width, GROUP * chunk * width);
    [
        lanes * head_dim,
        lanes * value_dim,
        lanes * of_keys,
        lanes * of_values,
        chunk * of_keys,
        chunk * of_values,
        weights,
        weights,
        chunk * width,
        width * head_dim.max(value_dim),
        chunk * head_dim,
        chunk * value_dim,
        chunk * head_dim,
    ]
}

/// What all the qk_blocks of a block have in common.
pub(super) struct SharedByBlocks<'a> {
    pub(super) blocking: Blocking,
    pub(super) grad_out: FloatView<'a>,
    pub(super) wants_q: bool,
    pub(super) bias: Option<&'a BiasSums<'a>>,
    pub(super) monitor: Monitor<'a>,
}

pub(super) struct QkBlock<'a> {
    pub(super) shared: &'a SharedByBlocks<'a>,
    pub(super) head: HeadBlock<'a>,
    pub(super) tiles: Range<usize>,
    pub(super) keys: Interval<Packed>,
    /// Of the cell's tiles.
    pub(super) state: &'a mut [f32],
    /// The gradients of the cell's keys, and of its values.
    pub(super) sums: [Option<&'a mut [f32]>; 2],
}

/// What a cell holds for one band of tiles.
struct LoadedQueries<'a> {
    shared: &'a SharedByBlocks<'a>,
    head: HeadBlock<'a>,
    tiles: Range<usize>,
    tile_ranges: [TileRanges; MAX_TILES],
    /// Q and dO, transposed.
    queries: &'a mut [f32],
    grads: &'a mut [f32],
    /// P and dS for a group of tiles, as `[tile][key of the chunk][lane]`.
    weights: &'a mut [f32],
    slopes: &'a mut [f32],
    /// The derivative of the softcap, for one tile.
    softcap: &'a mut [f32],
    hidden: HiddenLanes,
    /// The next chunk's keys and values, and this chunk's sums.
    prefetcher: [BlockPrefetcher; 2],
}

/// A chunk's keys and values.
type Keys<'a> = (Interval<Packed>, &'a KeyChunk<'a>, &'a [f32]);

impl Vectorised for (QkBlock<'_>, &mut [f32]) {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) -> Result<()> {
        let (QkBlock { shared, head, tiles, keys, state, sums: [of_k, of_v] }, scratch) = self;
        let (params, Dimensions { head_dim, value_dim, .. }) = (head.params, head.params.dims);
        let blocking = shared.blocking;
        let [queries, grads, q_panels, grad_panels, k_partial, v_partial, rest @ ..] =
            carve(scratch, scratch_lens(params, blocking));
        let [weights, slopes, softcap, rows, wide_keys, wide_values, strips] = rest;
        k_partial.fill(0.0);
        v_partial.fill(0.0);
        let mut kv_gradient = [
            of_k.map(|sums| KvGradient {
                blocking,
                columns: head_dim,
                panels: q_panels,
                partial: k_partial,
                sums,
            }),
            of_v.map(|sums| KvGradient {
                blocking,
                columns: value_dim,
                panels: grad_panels,
                partial: v_partial,
                sums,
            }),
        ];
        let tile_ranges = [TileRanges::empty(); MAX_TILES];
        let mut band = LoadedQueries {
            shared,
            head,
            tiles: 0..0,
            tile_ranges,
            queries,
            grads,
            weights,
            slopes,
            softcap,
            hidden: [0; MAX_CHUNK],
            prefetcher: [BlockPrefetcher::new([Region::of(&[]); 2], 0); 2],
        };

        let states = state.chunks_mut(blocking.tiles_per_block * state_len(params));
        for (first, state) in tiles.clone().step_by(blocking.tiles_per_block).zip(states) {
            let own = first..tiles.end.min(first + blocking.tiles_per_block);
            let span = band.load(simd, (own, state), keys, &mut kv_gradient, rows);
            for start in (span.start()..span.end()).step_by(blocking.chunk) {
                let chunk = Interval::new(start, start + blocking.chunk).intersect(span);
                let k = head.arrays.k.widen(simd, chunk, wide_keys);
                let v = head.arrays.v.widen(simd, chunk, wide_values);
                let k = KeyChunk::new::<S, ROWS>(simd, (k, head_dim), start, strips);
                let own = start - keys.start()..chunk.end() - keys.start();
                let next = Interval::new(chunk.end(), chunk.end() + blocking.chunk).intersect(span);
                let sums =
                    kv_gradient.each_ref().map(|a| a.as_ref().map_or(&[][..], |a| a.bytes(&own)));
                let turns = TileRanges::rows(&band.tile_ranges[..band.tiles.len()], chunk) / ROWS;
                band.prefetcher = [
                    BlockPrefetcher::new(head.regions(next), turns),
                    BlockPrefetcher::new(sums.map(Region::of), turns),
                ];
                for first in (0..band.tiles.len()).step_by(GROUP) {
                    let group = first..band.tiles.len().min(first + GROUP);
                    band.group::<S, ROWS>(simd, group, (chunk, &k, v), state, &mut kv_gradient);
                }
                for kv_gradient in kv_gradient.iter_mut().flatten() {
                    kv_gradient.flush(simd, own.clone());
                }
            }
            (shared.monitor)(params.tiling.pairs(band.tiles.clone(), head.unit.ranges, keys))?;
        }
        Ok(())
    }
}

impl LoadedQueries<'_> {
    /// Takes on `tiles` with their `state`, and returns the span of what they see among `keys`.
    #[inline(always)]
    fn load<S: Simd>(
        &mut self,
        simd: S,
        (tiles, state): (Range<usize>, &[f32]),
        keys: Interval<Packed>,
        kv_gradient: &mut [Option<KvGradient>; 2],
        rows: &mut [f32],
    ) -> Interval<Packed> {
        let HeadBlock { params, number, unit, .. } = self.head;
        let mut span = Interval::default();
        for (tile, ranges) in tiles.clone().zip(&mut self.tile_ranges) {
            *ranges = TileRanges::new(&params.tiling, tile, unit.ranges, keys);
            span = span.hull(ranges.any);
        }
        let queries = self.queries.chunks_exact_mut(params.dims.head_dim * width::<S>());
        let transposed =
            queries.zip(self.grads.chunks_exact_mut(params.dims.value_dim * width::<S>()));
        let busy = trim(0..tiles.len(), |index| self.tile_ranges[index].any);
        for (index, (queries, grads)) in transposed.enumerate().take(busy.end).skip(busy.start) {
            let (tile, ranges) = ((number, tiles.start + index), &self.tile_ranges[index]);
            let factors = &state[index * state_len(params) + (STATISTICS - 1) * width::<S>()..];
            let arrays = [
                (params.q, Some(params.options.scale), queries),
                (self.shared.grad_out, None, grads),
            ];
            for (kv_gradient, (array, scale, lanes)) in kv_gradient.iter_mut().zip(arrays) {
                // A query that gives these keys no weight must not reach them, whatever it holds.
                let takes_part = |lane: usize| ranges.sees_any(lane) && factors[lane] != 0.0;
                let factor = |lane| takes_part(lane).then(|| scale.unwrap_or(factors[lane]));
                params.tiling.load(simd, array, tile, factor, [rows, lanes]);
                if let Some(kv_gradient) = kv_gradient {
                    kv_gradient.load::<S>(index, rows);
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
        kv_gradient: &mut [Option<KvGradient>; 2],
    ) {
        let mut seen = [Interval::default(); GROUP];
        for (seen, ranges) in seen.iter_mut().zip(&self.tile_ranges[group.clone()]) {
            *seen = ranges.within(chunk);
        }
        let hull = seen.into_iter().fold(Interval::default(), Interval::hull);
        if hull.is_empty() {
            return;
        }
        let busy = trim(group.clone(), |index| seen[index - group.start]);
        let seen = &seen[busy.start - group.start..];
        let rows =
            |keys: Interval<Packed>| keys.start() - chunk.start()..keys.end() - chunk.start();
        let (len, size) = (state_len(self.head.params), self.shared.blocking.chunk);
        for (place, index) in busy.clone().enumerate() {
            let offset = |row: usize| (place * size + row) * width::<S>();
            let values = |keys| offset(rows(keys).start)..offset(rows(keys).end);
            // The products kv_gradient the group run over its hull, with zeros where a tile is empty.
            let seen = seen[place];
            let empty = match seen.is_empty() {
                true => [hull, seen],
                false => [(hull.start(), seen.start()), (seen.end(), hull.end())]
                    .map(|(start, end)| Interval::new(start, end)),
            };
            for keys in empty.into_iter().filter(|keys| !keys.is_empty()) {
                self.weights[values(keys)].fill(0.0);
                self.slopes[values(keys)].fill(0.0);
            }
            if !seen.is_empty() {
                let v = &v[rows(seen).start * self.head.params.dims.value_dim..];
                self.tile::<S, ROWS>(
                    simd,
                    index,
                    (seen, k, v),
                    values(seen),
                    &mut state[index * len..][..len],
                );
            }
        }
        for (kv_gradient, factors) in kv_gradient.iter_mut().zip([&*self.slopes, &*self.weights]) {
            if let Some(kv_gradient) = kv_gradient {
                kv_gradient.multiply::<S, ROWS>(simd, factors, busy.clone(), rows(hull));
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
        let (params, ranges) = (self.head.params, &self.tile_ranges[index]);
        let (q_len, grad_len) =
            (params.dims.head_dim * width::<S>(), params.dims.value_dim * width::<S>());
        let (weights, slopes) = (&mut self.weights[place.clone()], &mut self.slopes[place]);
        let (statistics, of_queries) = state.split_at_mut(STATISTICS * width::<S>());
        let score_tile = ScoreTile::new(self.head, self.tiles.start + index, seen);

        math::multiply::<S, ROWS>(
            simd,
            k.rows(seen),
            &self.queries[index * q_len..][..q_len],
            weights,
            &mut self.prefetcher[0],
        );
        math::multiply::<S, ROWS>(
            simd,
            v,
            &self.grads[index * grad_len..][..grad_len],
            slopes,
            &mut self.prefetcher[1],
        );
        let dense = score_tile.adjust(simd, weights, self.softcap, &mut self.hidden);
        let mask = TileMask { ranges, keys: seen, dense };
        score_tile.drop_out(simd, slopes);
        differentiate(simd, statistics, weights, slopes);
        score_tile.drop_out(simd, weights);
        mask.hide(simd, weights, 0.0);
        mask.hide(simd, slopes, 0.0);
        if let Some(sums) = self.shared.bias {
            score_tile.add_to_bias(slopes, sums);
        }
        if params.options.softcap.is_some() {
            slopes.iter_mut().zip(&*self.softcap).for_each(|(slope, inner)| *slope *= inner);
            mask.hide(simd, slopes, 0.0);
        }
        if self.shared.wants_q {
            softmax::add_weighted::<S, ROWS>(
                simd,
                &mask,
                (k, slopes),
                Blend::add(simd),
                of_queries,
            );
        }
    }
}

/// `tiles` without those at either end that see nothing.
#[inline(always)]
fn trim(tiles: Range<usize>, seen: impl Fn(usize) -> Interval<Packed>) -> Range<usize> {
    let mut busy = tiles.filter(|&tile| !seen(tile).is_empty());
    busy.next().map_or(0..0, |first| first..busy.next_back().unwrap_or(first) + 1)
}

/// Turns scores into weights, and the gradients of the weights into those of the scores.
#[inline(always)]
fn differentiate<S: Simd>(simd: S, statistics: &[f32], weights: &mut [f32], slopes: &mut [f32]) {
    #[inline(always)]
    fn rows<S: Simd, const N: usize>(simd: S, statistics: &[f32], [p, dp]: [&mut [f32]; 2]) {
        let (max, delta) = (load(simd, statistics), load(simd, &statistics[width::<S>()..]));
        let len = N * S::LEN;
        for (weights, slopes) in p.chunks_exact_mut(len).zip(dp.chunks_exact_mut(len)) {
            let mut scores = vectors::<S, N>(simd, weights);
            for i in 0..N {
                scores[i] = scores[i] - max[i % VECTORS];
            }
            let (weight, mut slope) = (exp(simd, scores), vectors::<S, N>(simd, slopes));
            for i in 0..N {
                slope[i] = weight[i] * (slope[i] - delta[i % VECTORS]);
            }
            put::<S, N>(weight, weights);
            put::<S, N>(slope, slopes);
        }
    }
    let paired = weights.len() - weights.len() % (2 * width::<S>());
    math::apart(
        simd,
        #[inline(always)]
        || {
            rows::<S, PAIR>(simd, statistics, [weights, slopes]);
            rows::<S, VECTORS>(simd, statistics, [&mut weights[paired..], &mut slopes[paired..]]);
        },
    );
}
