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
    bias::BiasSums,
    blocking::{Blocking, MAX_TILES},
    floats::FloatView,
    functions::exp,
    isa::{PAIR, VECTORS, Vectorised, WithScratch, width},
    kv_gradients::KvGradient,
    mask_builder::MaskBuilder,
    math::{self, Blend, load, put, vectors},
    params::{CpuParams, HeadBlock},
    prefetch::{BlockPrefetcher, Region},
    score_options::ScoreTile,
    simd::Simd,
    softmax::{self, KeyChunk},
    tile::TileBuffers,
    tile_ranges::{Cuts, KeyChunks, TileRanges},
    workers::carve,
};
use crate::{
    device::Monitor,
    error::Result,
    spec::{Dimensions, Interval, Kv, Packed},
};

/// The most tiles in a group, whose terms one product adds to dK or dV.
const TILES_PER_GROUP: usize = 4;

/// A tile's state starts with this many rows, each with a value for every lane: the maximum, δ and
/// the factor. The tile's dQ follows.
pub(super) const STATISTICS: usize = 3;

/// The number of f32 values in one tile's state.
pub(super) fn state_len(params: &CpuParams) -> usize {
    (STATISTICS + params.dims.head_dim) * params.tiling.width
}

/// The lengths of the parts of a [`QkBlock`]'s scratch memory.
pub(super) fn scratch_lens(
    params: &CpuParams,
    Blocking { keys_per_chunk, tiles_per_block }: Blocking,
) -> [usize; 14] {
    let (Dimensions { head_dim, value_dim, .. }, width) = (params.dims, params.tiling.width);
    let padded = params.dims.kv_columns().map(|columns| columns.next_multiple_of(width));
    let (lanes, weights) = (tiles_per_block * width, TILES_PER_GROUP * keys_per_chunk * width);
    [
        lanes * head_dim,                // queries
        lanes * value_dim,               // grad_out
        lanes * padded.k,                // q_panels
        lanes * padded.v,                // grad_panels
        keys_per_chunk * padded.k,       // k_chunk_sums
        keys_per_chunk * padded.v,       // v_chunk_sums
        weights,                         // weights
        weights,                         // grad_scores
        keys_per_chunk * width,          // softcap
        width * head_dim.max(value_dim), // rows
        keys_per_chunk * head_dim,       // wide_keys
        keys_per_chunk * value_dim,      // wide_values
        keys_per_chunk * head_dim,       // strips
        MaskBuilder::scratch_len(params, keys_per_chunk),
    ]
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
struct LoadedQueries<'a> {
    shared: &'a SharedByBlocks<'a>,
    head: HeadBlock<'a>,
    tiles: Range<usize>,
    tile_ranges: [TileRanges; MAX_TILES],
    /// Q and dO, as `[tile][column][lane]`.
    queries: &'a mut [f32],
    grad_out: &'a mut [f32],
    /// P and dS for a group of tiles, as `[tile][key of the chunk][lane]`.
    weights: &'a mut [f32],
    grad_scores: &'a mut [f32],
    /// The derivative of the softcap, for one tile.
    softcap: &'a mut [f32],
    masks: MaskBuilder<'a>,
    /// Fetches the next key chunk while the scores are computed.
    next_chunk: BlockPrefetcher,
    /// Fetches this key chunk's rows of dK and dV while dP is computed.
    chunk_gradients: BlockPrefetcher,
}

/// A key chunk.
#[derive(Clone, Copy)]
struct ChunkRows<'a> {
    keys: Interval<Packed>,
    k: &'a KeyChunk<'a>,
    v: &'a [f32],
}

impl Vectorised for WithScratch<'_, QkBlock<'_>> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) -> Result<()> {
        let WithScratch { task: QkBlock { shared, head, tiles, keys, state, sums }, scratch } =
            self;
        let (params, Dimensions { head_dim, value_dim, .. }) = (head.params, head.params.dims);
        let blocking = shared.blocking;
        let [queries, grad_out, q_panels, grad_panels, k_chunk_sums, v_chunk_sums, rest @ ..] =
            carve(scratch, scratch_lens(params, blocking));
        let [weights, grad_scores, softcap, rows, wide_keys, wide_values, strips, masks] = rest;
        k_chunk_sums.fill(0.0);
        v_chunk_sums.fill(0.0);
        let mut gradients = Kv {
            k: sums.k.map(|sums| KvGradient {
                blocking,
                columns: head_dim,
                panels: q_panels,
                chunk_sums: k_chunk_sums,
                sums,
            }),
            v: sums.v.map(|sums| KvGradient {
                blocking,
                columns: value_dim,
                panels: grad_panels,
                chunk_sums: v_chunk_sums,
                sums,
            }),
        };
        let idle = BlockPrefetcher::new(Kv { k: Region::of(&[]), v: Region::of(&[]) }, 0);
        let mut q_block = LoadedQueries {
            shared,
            head,
            tiles: 0..0,
            tile_ranges: Default::default(),
            queries,
            grad_out,
            weights,
            grad_scores,
            softcap,
            masks: MaskBuilder::new(masks),
            next_chunk: idle,
            chunk_gradients: idle,
        };

        let states = state.chunks_mut(blocking.tiles_per_block * state_len(params));
        for (first, state) in tiles.clone().step_by(blocking.tiles_per_block).zip(states) {
            let block_tiles = first..tiles.end.min(first + blocking.tiles_per_block);
            let mut chunks = q_block.load(simd, block_tiles, state, keys, &mut gradients, rows);
            while let Some(chunk) = chunks.next() {
                let start = chunk.start();
                let k = head.arrays.k.widen(simd, chunk, wide_keys);
                let v = head.arrays.v.widen(simd, chunk, wide_values);
                let k = KeyChunk::new::<S, ROWS>(simd, k, head_dim, start, strips);
                let chunk_rows = start - keys.start()..chunk.end() - keys.start();
                let sums = gradients
                    .as_ref()
                    .map(|a| a.as_ref().map_or(&[][..], |a| a.bytes(&chunk_rows)));
                let iterations =
                    TileRanges::rows(&q_block.tile_ranges[..q_block.tiles.len()], chunk) / ROWS;
                q_block.next_chunk = BlockPrefetcher::new(head.regions(chunks.peek()), iterations);
                q_block.chunk_gradients = BlockPrefetcher::new(sums.map(Region::of), iterations);
                for first in (0..q_block.tiles.len()).step_by(TILES_PER_GROUP) {
                    let group = first..q_block.tiles.len().min(first + TILES_PER_GROUP);
                    let chunk = ChunkRows { keys: chunk, k: &k, v };
                    q_block.group::<S, ROWS>(simd, group, chunk, state, &mut gradients);
                }
                for gradient in gradients.as_mut().into_iter().flatten() {
                    gradient.flush(simd, chunk_rows.clone());
                }
            }
            (shared.monitor)(params.tiling.pairs(
                q_block.tiles.clone(),
                head.head_rows.ranges,
                keys,
            ))?;
        }
        Ok(())
    }
}

impl LoadedQueries<'_> {
    /// Makes `tiles` the current Q block, by loading their Q and dO. Returns the chunks of `keys`
    /// that they work on.
    #[inline(always)]
    fn load<S: Simd>(
        &mut self,
        simd: S,
        tiles: Range<usize>,
        state: &[f32],
        keys: Interval<Packed>,
        gradients: &mut Kv<Option<KvGradient>>,
        rows: &mut [f32],
    ) -> KeyChunks {
        let HeadBlock { params, kv_head, head_rows, .. } = self.head;
        for (tile, ranges) in tiles.clone().zip(&mut self.tile_ranges) {
            *ranges = TileRanges::new(&params.tiling, tile, head_rows.ranges, keys);
        }
        let queries = self.queries.chunks_exact_mut(params.dims.head_dim * width::<S>());
        let transposed =
            queries.zip(self.grad_out.chunks_exact_mut(params.dims.value_dim * width::<S>()));
        for (index, (queries, grad_out)) in transposed.enumerate().take(tiles.len()) {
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
            for (gradient, (array, scale, lanes)) in gradients.as_mut().into_iter().zip(arrays) {
                // A query that gives these keys no weight is loaded as zeros, so that a NaN in it
                // cannot reach their gradients.
                let takes_part = |lane: usize| ranges.sees_any(lane) && factors[lane] != 0.0;
                let factor = |lane| takes_part(lane).then(|| scale.unwrap_or(factors[lane]));
                params.tiling.load(simd, array, kv_head, tile, factor, TileBuffers { rows, lanes });
                if let Some(gradient) = gradient {
                    gradient.load::<S>(index, rows);
                }
            }
        }
        self.tiles = tiles;
        let size = self.shared.blocking.keys_per_chunk;
        KeyChunks::new(&self.tile_ranges[..self.tiles.len()], size, Cuts::FromStart)
    }

    /// Runs all five products for a group of the Q block's tiles and one key chunk.
    #[inline(always)]
    fn group<S: Simd, const ROWS: usize>(
        &mut self,
        simd: S,
        group: Range<usize>,
        chunk: ChunkRows,
        state: &mut [f32],
        gradients: &mut Kv<Option<KvGradient>>,
    ) {
        // The products for dK and dV run over all the keys that any tile of the group sees. So each
        // tile needs zeros in P and dS for those that it skips.
        let (len, mut seen) = (state_len(self.head.params), [Interval::default(); TILES_PER_GROUP]);
        for (slot, index) in group.clone().enumerate() {
            while let Some(piece) = self.tile_ranges[index].next_piece(chunk.keys) {
                let done = self.tile::<S, ROWS>(
                    simd,
                    index,
                    chunk,
                    piece,
                    &mut state[index * len..][..len],
                );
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
        let first = self.place(busy.start, chunk.keys, chunk.keys).start;
        let rows = hull.start() - chunk.keys.start()..hull.end() - chunk.keys.start();
        for (gradient, factors) in
            gradients.as_mut().into_iter().zip([&*self.grad_scores, &*self.weights])
        {
            if let Some(gradient) = gradient {
                gradient.multiply::<S, ROWS>(simd, &factors[first..], busy.clone(), rows.clone());
            }
        }
    }

    /// Where the buffers of P and dS have some `keys` of a `chunk`, for the Q block's `index`th tile.
    #[inline(always)]
    fn place(&self, index: usize, chunk: Interval<Packed>, keys: Interval<Packed>) -> Range<usize> {
        let (size, width) = (self.shared.blocking.keys_per_chunk, self.head.params.tiling.width);
        let row = index % TILES_PER_GROUP * size + keys.start() - chunk.start();
        row * width..(row + keys.len()) * width
    }

    #[inline(always)]
    fn clear(&mut self, index: usize, chunk: Interval<Packed>, keys: Interval<Packed>) {
        if !keys.is_empty() {
            let place = self.place(index, chunk, keys);
            self.weights[place.clone()].fill(0.0);
            self.grad_scores[place].fill(0.0);
        }
    }

    /// Computes P and dS for a `piece` of one tile's keys, and adds to the tile's dQ. Returns the keys
    /// that it has done, which leave out any at the ends that a dense mask hides.
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(
        &mut self,
        simd: S,
        index: usize,
        ChunkRows { keys: chunk, k, v }: ChunkRows,
        piece: Interval<Packed>,
        state: &mut [f32],
    ) -> Interval<Packed> {
        let (params, tile, whole) =
            (self.head.params, self.tiles.start + index, self.place(index, chunk, piece));
        let Some(mask) = self.masks.build(simd, self.head, tile, &self.tile_ranges[index], piece)
        else {
            return Interval::default();
        };
        let (seen, width) = (mask.keys, width::<S>());
        let first = whole.start + (seen.start() - piece.start()) * width;
        let weights = &mut self.weights[first..][..seen.len() * width];
        let grad_scores = &mut self.grad_scores[first..][..seen.len() * width];
        let (q_len, grad_len) = (params.dims.head_dim * width, params.dims.value_dim * width);
        let (statistics, grad_q) = state.split_at_mut(STATISTICS * width);
        let score_tile = ScoreTile::new(self.head, tile, seen);
        let v = &v[(seen.start() - chunk.start()) * params.dims.value_dim..];

        math::multiply::<S, ROWS>(
            simd,
            k.rows(seen),
            &self.queries[index * q_len..][..q_len],
            weights,
            &mut self.next_chunk,
        );
        math::multiply::<S, ROWS>(
            simd,
            v,
            &self.grad_out[index * grad_len..][..grad_len],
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
        if self.shared.wants_q {
            softmax::add_weighted::<S, ROWS>(simd, &mask, k, grad_scores, Blend::add(simd), grad_q);
        }
        seen
    }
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
