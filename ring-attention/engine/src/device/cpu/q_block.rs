//! The forward pass over one Q block: a run of neighbouring tiles, which goes through the keys of a
//! K/V block one key chunk at a time.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    arithmetic::Multiplying,
    blocking::{Blocking, MAX_TILES},
    epilogue::Epilogue,
    isa::{MAX_WIDTH, VECTORS, width},
    mask_builder::MaskBuilder,
    math,
    params::{CpuParams, HeadBlock},
    prefetch::BlockPrefetcher,
    products::Products,
    score_options::ScoreTile,
    simd::Simd,
    softmax::{self, STATISTICS},
    tile::TileBuffers,
    tile_ranges::{Cuts, KeyChunks, TileRanges},
    workers::WithScratch,
};
use crate::{
    device::{Goal, Outputs},
    error::Result,
    spec::{Dimensions, Finalized, Interval, Softmax},
};

/// The number of f32 values in one tile's running state.
pub(super) fn state_len(params: &CpuParams) -> usize {
    (STATISTICS + params.dims.value_dim) * params.tiling.width
}

/// One thread's task in the forward pass: some tiles of a K/V head's queries, against that head's
/// keys in one K/V block.
pub(super) struct QBlock<'a> {
    pub(super) head: HeadBlock<'a>,
    pub(super) blocking: Blocking,
    pub(super) tiles: Range<usize>,
    /// Whether the running state still has to be reset.
    pub(super) fresh: bool,
    /// The running state of the tiles. It is `None` if this is the only K/V block, because scratch
    /// memory will then do.
    pub(super) state: Option<&'a mut [f32]>,
    pub(super) goal: Goal,
    /// Where the results go. It is `None` until the last K/V block.
    pub(super) epilogues: Option<Outputs<Epilogue<'a>>>,
}

impl Multiplying for WithScratch<'_, QBlock<'_>> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd, P: Products<S>>(self, simd: S, products: P) -> Result<()> {
        let WithScratch { task, scratch } = self;
        let QBlock { head, blocking, tiles, fresh, state, goal, epilogues } = task;
        let HeadBlock { params, kv_head, head_rows, .. } = head;
        let (Dimensions { head_dim, value_dim, .. }, tiling) = (params.dims, &params.tiling);
        let (width, state_len, q_len) = (width::<S>(), state_len(params), P::tile_len(head_dim));
        let [queries, scratch_state, scores, rows, keys, values, masks] = scratch.parts([
            tiles.len() * q_len,
            tiles.len() * state_len,
            blocking.keys_per_chunk * width,
            state_len.max(q_len),
            P::rows_len(blocking.keys_per_chunk, head_dim),
            P::columns_len(blocking.keys_per_chunk, value_dim),
            MaskBuilder::scratch_len(params, blocking.keys_per_chunk),
        ])?;
        let state = state.unwrap_or(scratch_state);

        let mut tile_ranges = SmallVec::<[TileRanges; MAX_TILES]>::new();
        for (index, tile) in tiles.clone().enumerate() {
            if fresh {
                softmax::reset(&mut state[index * state_len..][..state_len], width);
            }
            let keys = Interval::new(0, head_rows.rows.len());
            tile_ranges.push(TileRanges::new(tiling, tile, head_rows.ranges, keys));
            let ranges = &tile_ranges[index];
            if !ranges.any.is_empty() {
                let lanes = &mut queries[index * q_len..][..q_len];
                let factor = |lane| ranges.sees_any(lane).then_some(params.options.scale);
                let source = tiling.rows_of(params.q, kv_head, tile, factor);
                products.load(simd, &source, TileBuffers { rows, lanes });
            }
        }

        // Key chunks start at multiples of their size. So a query's sums do not depend on which Q
        // block its tile is in, and the thread count changes no bit of the result.
        let mut chunks = KeyChunks::new(&tile_ranges, blocking.keys_per_chunk, Cuts::OnGrid);
        let mut masks = MaskBuilder::new(masks);
        let _entered = products.enter();
        while let Some(chunk) = chunks.next() {
            let keys = products.rows(simd, head.arrays.k, chunk, keys);
            let mut values = products.columns(simd, head.arrays.v, chunk, values);
            let iterations = TileRanges::rows(&tile_ranges, chunk) / P::ROWS;
            let prefetcher = &mut BlockPrefetcher::new(head.regions(chunks.peek()), iterations);

            for (index, tile) in tiles.clone().enumerate() {
                while let Some(piece) = tile_ranges[index].next_piece(chunk) {
                    let Some(mask) = masks.build(simd, head, tile, &tile_ranges[index], piece)
                    else {
                        continue;
                    };
                    let seen = mask.keys;
                    let queries = &queries[index * q_len..][..q_len];
                    let scores = &mut scores[..seen.len() * width];
                    let state = &mut state[index * state_len..][..state_len];
                    let (statistics, means) = state.split_at_mut(STATISTICS * width);
                    let score_tile = ScoreTile::new(head, tile, seen);

                    products.multiply(simd, &keys, seen, queries, scores, prefetcher);
                    score_tile.adjust(simd, scores, mask.bias, &mut []);
                    mask.hide(simd, scores, f32::NEG_INFINITY);
                    let blend = softmax::weigh::<S, VECTORS>(simd, scores, statistics, drop);
                    score_tile.drop_out(simd, scores);
                    products.add_weighted(simd, &mask, &mut values, scores, blend, means);
                }
            }
        }

        let Some(mut epilogues) = epilogues else { return Ok(()) };
        for (tile, state) in tiles.zip(state.chunks_exact_mut(state_len)) {
            match goal {
                Goal::State => epilogues.out.write(simd, state, rows),
                _ => finalize(simd, head, tile, state, &mut epilogues, rows),
            }
        }
        Ok(())
    }
}

/// Writes the results of a tile that has seen all its keys.
#[inline(always)]
fn finalize<S: Simd>(
    simd: S,
    HeadBlock { params, kv_head, .. }: HeadBlock,
    tile: usize,
    state: &mut [f32],
    epilogues: &mut Outputs<Epilogue>,
    scratch: &mut [f32],
) {
    let (width, sinks) = (width::<S>(), params.options.sinks.as_ref());
    let (statistics, out) = state.split_at_mut(STATISTICS * width);
    let (mut shares, mut lses) = ([0.0; MAX_WIDTH], [0.0; MAX_WIDTH]);
    let mut saved = [0.0; Softmax::COLUMNS * MAX_WIDTH];
    for (lane, [_, head, _]) in params.tiling.queries(kv_head, tile).enumerate() {
        let sink = sinks.map(|sinks| sinks[head]);
        let Finalized { softmax: Softmax { max, factor, sink }, share, lse } =
            Softmax::finalize(statistics[lane], statistics[width + lane], sink);
        (shares[lane], lses[lane]) = (share, lse);
        (saved[lane], saved[width + lane], saved[2 * width + lane]) = (max, factor, sink);
    }
    // Without a sink, the keys have all of the weight.
    if sinks.is_some() {
        math::scale(simd, out, math::load(simd, &shares));
    }
    let saved = &saved[..Softmax::COLUMNS * width];
    let arrays =
        Outputs { out: &*out, lse: &lses[..width], softmax: Some(saved), unrounded: Some(&*out) };
    let Outputs { out, lse, softmax, unrounded } = epilogues.as_mut().zip(arrays);
    for (epilogue, lanes) in [Some(out), Some(lse), softmax, unrounded].into_iter().flatten() {
        epilogue.write(simd, lanes, scratch);
    }
}
