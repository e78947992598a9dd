//! The backward pass over one (Q, KV) block: some tiles of queries against some keys.
//!
//! The weights P are recomputed from each query's [`Softmax`](crate::spec::Softmax). With δ = dO·O
//! - dlse for each query, the gradient of the scores, dS, and those of the inputs are
//!
//! ```text
//! dP = dO Vᵀ    dS = P ∘ (dP - δ)    dQ = dS K    dK = dSᵀ Q    dV = Pᵀ dO
//! ```
//!
//! The softmax's normalising factor is multiplied into a query's dO and δ once, which saves
//! multiplying each of its weights by it.
//!
//! The scores, dP, dS and dQ have queries in the lanes, as in the forward pass. dK and dV sum over
//! queries, so their products take a group of tiles at once and have a head's columns in the lanes.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::{
    arithmetic::Multiplying,
    bias::BiasSums,
    blocking::{Blocking, MAX_TILES, TILES_PER_GROUP},
    floats::FloatView,
    functions::exp,
    isa::{PAIR, VECTORS, width},
    mask_builder::MaskBuilder,
    math::{self, Blend, load, put, vectors},
    params::{CpuParams, HeadBlock},
    prefetch::{BlockPrefetcher, Region},
    products::{KvGradient, Products},
    score_options::ScoreTile,
    simd::Simd,
    tile::TileBuffers,
    tile_ranges::{Cuts, KeyChunks, TileRanges},
    workers::WithScratch,
};
use crate::{
    device::Monitor,
    error::Result,
    spec::{Dimensions, Interval, Kv, Packed},
};

/// A tile's state starts with this many rows, each with a value for every lane: the maximum, δ and
/// the factor. The tile's dQ follows.
pub(super) const STATISTICS: usize = 3;

/// The number of f32 values in one tile's state.
pub(super) fn state_len(params: &CpuParams) -> usize {
    (STATISTICS + params.dims.head_dim) * params.tiling.width
}

/// What all the (Q, KV) blocks of one K/V block have in common.
pub(super) struct SharedByBlocks<'a> {
    pub(super) blocking: Blocking,
    pub(super) grad_out: FloatView<'a>,
    pub(super) wants_q: bool,
    pub(super) bias: Option<&'a BiasSums<'a>>,
    pub(super) monitor: Monitor<'a>,
}

/// One thread's task in the backward pass. It goes through its tiles one Q block at a time, and
/// each Q block goes through its keys one key chunk at a time.
pub(super) struct QkBlock<'a> {
    pub(super) shared: &'a SharedByBlocks<'a>,
    pub(super) head: HeadBlock<'a>,
    pub(super) tiles: Range<usize>,
    pub(super) keys: Interval<Packed>,
    /// The [`STATISTICS`] and dQ of each of the tiles.
    pub(super) state: &'a mut [f32],
    /// The gradients of the keys and of their values, where they are wanted.
    pub(super) sums: Kv<Option<&'a mut [f32]>>,
}

/// The Q block that a [`QkBlock`] is working on, in scratch memory.
struct LoadedQueries<'a, S: Simd, P: Products<S>> {
    simd: S,
    products: P,
    shared: &'a SharedByBlocks<'a>,
    head: HeadBlock<'a>,
    tiles: Range<usize>,
    tile_ranges: [TileRanges; MAX_TILES],
    /// The packed tiles of Q and of dO.
    queries: &'a mut [f32],
    grad_out: &'a mut [f32],
    /// That of the keys holds dS, and that of the values P, even if it is not wanted itself.
    gradients: Kv<P::KvGradient<'a>>,
    /// The derivative of the softcap, for one tile.
    softcap: &'a mut [f32],
    masks: MaskBuilder<'a>,
    /// Fetches the next key chunk while the scores are computed.
    next_chunk: BlockPrefetcher,
    /// Fetches this key chunk's rows of dK and dV while dP is computed.
    chunk_gradients: BlockPrefetcher,
}

/// A key chunk, packed for the products.
struct KeyChunk<'a, S: Simd, P: Products<S>> {
    keys: Interval<Packed>,
    rows: Kv<P::Rows<'a>>,
    /// The keys once more, if dQ is wanted.
    k_columns: Option<P::Columns<'a>>,
    /// Its rows of dK and dV, where they are wanted.
    sums: Kv<Option<&'a mut [f32]>>,
}

impl Multiplying for WithScratch<'_, QkBlock<'_>> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd, P: Products<S>>(self, simd: S, products: P) -> Result<()> {
        let WithScratch { task: QkBlock { shared, head, tiles, keys, state, mut sums }, scratch } =
            self;
        let (params, Dimensions { head_dim, value_dim, .. }) = (head.params, head.params.dims);
        let blocking @ Blocking { keys_per_chunk, tiles_per_block } = shared.blocking;
        let [queries, grad_out, rows, grad_k, grad_v, k_rows, v_rows, k_columns, softcap, masks] =
            scratch.parts([
                tiles_per_block * P::tile_len(head_dim),
                tiles_per_block * P::tile_len(value_dim),
                P::tile_len(head_dim.max(value_dim)),
                P::kv_gradient_len(blocking, head_dim),
                P::kv_gradient_len(blocking, value_dim),
                P::rows_len(keys_per_chunk, head_dim),
                P::rows_len(keys_per_chunk, value_dim),
                P::columns_len(keys_per_chunk, head_dim),
                keys_per_chunk * width::<S>(),
                MaskBuilder::scratch_len(params, keys_per_chunk),
            ])?;
        let idle = BlockPrefetcher::new(Kv { k: Region::of(&[]), v: Region::of(&[]) }, 0);
        let mut q_block = LoadedQueries {
            simd,
            products,
            shared,
            head,
            tiles: 0..0,
            tile_ranges: Default::default(),
            queries,
            grad_out,
            gradients: Kv {
                k: products.kv_gradient(blocking, head_dim, grad_k),
                v: products.kv_gradient(blocking, value_dim, grad_v),
            },
            softcap,
            masks: MaskBuilder::new(masks),
            next_chunk: idle,
            chunk_gradients: idle,
        };

        let states = state.chunks_mut(tiles_per_block * state_len(params));
        for (first, state) in tiles.clone().step_by(tiles_per_block).zip(states) {
            let block_tiles = first..tiles.end.min(first + tiles_per_block);
            let mut chunks = q_block.load(block_tiles.clone(), state, keys, rows);
            let entered = products.enter();
            while let Some(chunk) = chunks.next() {
                let Range { start, end } = within(keys, chunk);
                let sums = sums.as_mut().zip(params.dims.kv_columns()).map(|(sums, columns)| {
                    Some(&mut sums.as_mut()?[start * columns..end * columns])
                });
                let chunk = KeyChunk {
                    keys: chunk,
                    rows: Kv {
                        k: products.rows(simd, head.arrays.k, chunk, k_rows),
                        v: products.rows(simd, head.arrays.v, chunk, v_rows),
                    },
                    k_columns: match shared.wants_q {
                        true => Some(products.columns(simd, head.arrays.k, chunk, k_columns)),
                        false => None,
                    },
                    sums,
                };
                q_block.chunk(chunk, chunks.peek(), state);
            }
            drop(entered);
            (shared.monitor)(params.tiling.pairs(block_tiles, head.head_rows.ranges, keys))?;
        }
        Ok(())
    }
}

impl<S: Simd, P: Products<S>> LoadedQueries<'_, S, P> {
    /// Makes `tiles` the current Q block, by loading their Q and dO. Returns the chunks of `keys`
    /// that they work on.
    #[inline(always)]
    fn load(
        &mut self,
        tiles: Range<usize>,
        state: &[f32],
        keys: Interval<Packed>,
        rows: &mut [f32],
    ) -> KeyChunks {
        let HeadBlock { params, kv_head, head_rows, .. } = self.head;
        for (tile, ranges) in tiles.clone().zip(&mut self.tile_ranges) {
            *ranges = TileRanges::new(&params.tiling, tile, head_rows.ranges, keys);
        }
        let queries = self.queries.chunks_exact_mut(P::tile_len(params.dims.head_dim));
        let packed =
            queries.zip(self.grad_out.chunks_exact_mut(P::tile_len(params.dims.value_dim)));
        for (index, (queries, grad_out)) in packed.enumerate().take(tiles.len()) {
            // A tile that sees nothing is read only if it lies between two of its group that do.
            let first = index - index % TILES_PER_GROUP;
            let group = first..tiles.len().min(first + TILES_PER_GROUP);
            if !trim(group, |index| self.tile_ranges[index].any).contains(&index) {
                continue;
            }
            let (tile, ranges) = (tiles.start + index, &self.tile_ranges[index]);
            let factors = &state[index * state_len(params) + (STATISTICS - 1) * width::<S>()..];
            // dK is made from Q times the scale, and dV from dO times each query's factor.
            let arrays = [
                (params.q, Some(params.options.scale), queries),
                (self.shared.grad_out, None, grad_out),
            ];
            for (gradient, (array, scale, lanes)) in self.gradients.as_mut().into_iter().zip(arrays)
            {
                // A query that gives these keys no weight is loaded as zeros, so that a NaN in it
                // cannot reach their gradients.
                let takes_part = |lane: usize| ranges.sees_any(lane) && factors[lane] != 0.0;
                let factor = |lane| takes_part(lane).then(|| scale.unwrap_or(factors[lane]));
                let source = params.tiling.rows_of(array, kv_head, tile, factor);
                self.products.load(self.simd, &source, TileBuffers { rows, lanes });
                gradient.load(self.simd, index, TileBuffers { rows, lanes });
            }
        }
        self.tiles = tiles;
        let size = self.shared.blocking.keys_per_chunk;
        KeyChunks::new(&self.tile_ranges[..self.tiles.len()], size, Cuts::FromStart)
    }

    /// Takes the Q block through one key chunk, and prefetches the `next`.
    #[inline(always)]
    fn chunk(&mut self, mut chunk: KeyChunk<S, P>, next: Interval<Packed>, state: &mut [f32]) {
        let tiles = self.tiles.len();
        let iterations = TileRanges::rows(&self.tile_ranges[..tiles], chunk.keys) / P::ROWS;
        let sums = chunk.sums.as_ref().map(|sums| sums.as_deref().unwrap_or_default());
        let sums = sums.map(|sums| Region::of(bytemuck::cast_slice(sums)));
        self.next_chunk = BlockPrefetcher::new(self.head.regions(next), iterations);
        self.chunk_gradients = BlockPrefetcher::new(sums, iterations);
        for first in (0..tiles).step_by(TILES_PER_GROUP) {
            self.group(first..tiles.min(first + TILES_PER_GROUP), &mut chunk, state);
        }
        for (gradient, sums) in self.gradients.as_mut().zip(chunk.sums) {
            if let Some(sums) = sums {
                gradient.flush(self.simd, sums);
            }
        }
    }

    /// Runs all five products for a group of the Q block's tiles and one key chunk.
    #[inline(always)]
    fn group(&mut self, group: Range<usize>, chunk: &mut KeyChunk<S, P>, state: &mut [f32]) {
        // The products for dK and dV run over all the keys that any tile of the group sees. So each
        // tile needs zeros in P and dS for those that it skips.
        let (len, mut seen) = (state_len(self.head.params), [Interval::default(); TILES_PER_GROUP]);
        for (slot, index) in group.clone().enumerate() {
            while let Some(piece) = self.tile_ranges[index].next_piece(chunk.keys) {
                let done = self.tile(index, chunk, piece, &mut state[index * len..][..len]);
                if !seen[slot].is_empty() {
                    self.clear(index, chunk.keys, Interval::new(seen[slot].end(), done.start()));
                }
                seen[slot] = seen[slot].hull(done);
            }
        }
        let hull = seen.into_iter().fold(Interval::default(), Interval::hull);
        if hull.is_empty() {
            return;
        }
        let busy = trim(group.clone(), |index| seen[index - group.start]);
        for index in busy.clone() {
            let seen = seen[index - group.start];
            self.clear(index, chunk.keys, Interval::new(hull.start(), seen.start()));
            self.clear(index, chunk.keys, Interval::new(seen.end().max(hull.start()), hull.end()));
        }
        for (gradient, sums) in self.gradients.as_mut().zip(chunk.sums.as_mut()) {
            if let Some(sums) = sums {
                gradient.multiply(self.simd, busy.clone(), within(chunk.keys, hull), sums);
            }
        }
    }

    #[inline(always)]
    fn clear(&mut self, index: usize, chunk: Interval<Packed>, keys: Interval<Packed>) {
        if !keys.is_empty() {
            self.gradients.k.clear(index, within(chunk, keys));
            self.gradients.v.clear(index, within(chunk, keys));
        }
    }

    /// Computes P and dS for a `piece` of one tile's keys, and adds to the tile's dQ. Returns the keys
    /// that it has done, which leave out any at the ends that a dense mask hides.
    #[inline(always)]
    fn tile(
        &mut self,
        index: usize,
        chunk: &mut KeyChunk<S, P>,
        piece: Interval<Packed>,
        state: &mut [f32],
    ) -> Interval<Packed> {
        let (simd, products) = (self.simd, self.products);
        let (params, tile) = (self.head.params, self.tiles.start + index);
        let Some(mask) = self.masks.build(simd, self.head, tile, &self.tile_ranges[index], piece)
        else {
            return Interval::default();
        };
        let (seen, rows) = (mask.keys, within(chunk.keys, mask.keys));
        let weights = self.gradients.v.weights(index, rows.clone());
        let grad_scores = self.gradients.k.weights(index, rows.clone());
        let Kv { k: q_len, v: grad_len } = params.dims.kv_columns().map(P::tile_len);
        let queries = &self.queries[index * q_len..][..q_len];
        let grad_out = &self.grad_out[index * grad_len..][..grad_len];
        let (statistics, grad_q) = state.split_at_mut(STATISTICS * width::<S>());
        let score_tile = ScoreTile::new(self.head, tile, seen);

        products.multiply(simd, &chunk.rows.k, seen, queries, weights, &mut self.next_chunk);
        products.multiply(
            simd,
            &chunk.rows.v,
            seen,
            grad_out,
            grad_scores,
            &mut self.chunk_gradients,
        );
        score_tile.adjust(simd, weights, mask.bias, self.softcap);
        // Up to here, `weights` holds the scores and `grad_scores` holds dP.
        score_tile.drop_out(simd, grad_scores);
        differentiate(simd, statistics, weights, grad_scores);
        score_tile.drop_out(simd, weights);
        mask.hide(simd, weights, 0.0);
        mask.hide(simd, grad_scores, 0.0);
        if let Some(sums) = self.shared.bias {
            score_tile.add_to_bias(grad_scores, sums);
        }
        if params.options.softcap.is_some() {
            grad_scores
                .iter_mut()
                .zip(&*self.softcap)
                .for_each(|(grad, derivative)| *grad *= derivative);
            mask.hide(simd, grad_scores, 0.0);
        }
        if let Some(keys) = &mut chunk.k_columns {
            products.add_weighted(simd, &mask, keys, grad_scores, Blend::add(simd), grad_q);
        }
        self.gradients.k.keep(simd, index, rows.clone());
        self.gradients.v.keep(simd, index, rows);
        seen
    }
}

/// Where `part` lies, counted from the start of `whole`.
#[inline(always)]
fn within(whole: Interval<Packed>, part: Interval<Packed>) -> Range<usize> {
    part.start() - whole.start()..part.end() - whole.start()
}

/// `tiles` without those at either end that see nothing.
#[inline(always)]
fn trim(tiles: Range<usize>, seen: impl Fn(usize) -> Interval<Packed>) -> Range<usize> {
    let mut busy = tiles.filter(|&tile| !seen(tile).is_empty());
    busy.next().map_or(0..0, |first| first..busy.next_back().unwrap_or(first) + 1)
}

/// In place, turns the scores in `weights` into P, and the dP in `grad_scores` into dS.
#[inline(always)]
fn differentiate<S: Simd>(
    simd: S,
    statistics: &[f32],
    weights: &mut [f32],
    grad_scores: &mut [f32],
) {
    #[inline(always)]
    fn rows<S: Simd, const N: usize>(simd: S, statistics: &[f32], p: &mut [f32], dp: &mut [f32]) {
        let (max, delta) = (load(simd, statistics), load(simd, &statistics[width::<S>()..]));
        let len = N * S::LEN;
        for (weights, grad_scores) in p.chunks_exact_mut(len).zip(dp.chunks_exact_mut(len)) {
            let mut scores = vectors::<S, N>(simd, weights);
            for i in 0..N {
                scores[i] = scores[i] - max[i % VECTORS];
            }
            let (weight, mut grad) = (exp(simd, scores), vectors::<S, N>(simd, grad_scores));
            for i in 0..N {
                grad[i] = weight[i] * (grad[i] - delta[i % VECTORS]);
            }
            put::<S, N>(weight, weights);
            put::<S, N>(grad, grad_scores);
        }
    }
    let paired = weights.len() - weights.len() % (2 * width::<S>());
    math::apart(
        simd,
        #[inline(always)]
        || {
            rows::<S, PAIR>(simd, statistics, weights, grad_scores);
            rows::<S, VECTORS>(
                simd,
                statistics,
                &mut weights[paired..],
                &mut grad_scores[paired..],
            );
        },
    );
}
