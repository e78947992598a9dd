//! The forward pass for a few queries against many keys, which is bound by memory.
//!
//! In the usual kernel, so few queries would leave most lanes idle and would not repay the packing
//! of the values. So here the lanes of the two products hold the columns of a head. Keys and values
//! are read in place, once for all the heads of a tile. Between the products the scores form an
//! ordinary tile, so both kernels share the masks, the softmax and the score options.
//!
//! The keys are split among the threads at fixed places, and the running states of the parts merge
//! in order, so the thread count changes no bit of the result.

use std::ops::{Range, RangeInclusive};

use super::{
    arithmetic::Arithmetic,
    decode_products,
    floats::Floats,
    isa::{Isa, MAX_WIDTH, VECTORS, Vectorised, width},
    mask::TileMask,
    mask_builder::MaskBuilder,
    math::Blend,
    merge,
    params::{CpuParams, HeadArray, HeadBlock},
    prefetch::StreamPrefetcher,
    q_block::state_len,
    score_options::ScoreTile,
    simd::Simd,
    softmax::{self, STATISTICS},
    stored::{Stored, StoredRows},
    tile_ranges::{Cuts, KeyChunks, TileRanges},
    workers::{WithScratch, Workspace},
};
use crate::{
    device::Monitor,
    error::Result,
    spec::{Dimensions, Interval, Kv, Packed, Union},
};

/// The keys of a task: as many as leave a call [`PARTS`] tasks, within these bounds.
const KEYS_PER_PART: RangeInclusive<usize> = 256..=1024;
const PARTS: usize = 16;
/// The keys in one of this kernel's key chunks.
const KEYS_PER_CHUNK: usize = 64;
/// About how many bytes a product could read in the time that the softmax takes for one vector.
const SOFTMAX_BYTES: usize = 64;

/// Whether a K/V head has so few queries that this kernel beats the general one.
pub(super) fn is_faster(general: Arithmetic, dims: &Dimensions) -> bool {
    let most = match general {
        Arithmetic::Widened(_) => 3 * general.width() / 2,
        Arithmetic::Rounded(_) => general.width() / 2,
    };
    (1..=most).contains(&(dims.heads_per_kv() * dims.queries))
}

/// Folds a K/V block, given as its `heads`, into the running state of the head chunk `kv_heads`.
/// That state is reset first if it is `fresh`.
pub(super) fn update<'a>(
    isa: Isa,
    Workspace { workers, state, part_states }: &mut Workspace,
    params: &CpuParams,
    kv_heads: Range<usize>,
    fresh: bool,
    heads: impl Iterator<Item = HeadBlock<'a>>,
    monitor: Monitor,
) -> Result<()> {
    let (tiling, columns) = (&params.tiling, STATISTICS + params.dims.value_dim);
    let mut parts = Vec::new();
    for head in heads {
        for span in spans(head) {
            let part = |tile| Part { head, tile, span };
            parts.extend((0..tiling.tiles()).map(part));
        }
    }

    // Heads whose rows alternate in memory take turns, so that they share the translations of its pages.
    if parts.first().is_some_and(|part| part.head.is_strided()) {
        parts.sort_by_key(|part| (part.head.kv_head / params.dims.kv_heads, part.span.start()));
    }

    let len = tiling.count(0..1) * columns;
    let part_states = part_states.get(parts.len() * len + columns)?;
    let (row, part_states) = part_states.split_at_mut(columns);
    let tasks =
        parts.iter().zip(parts.iter().cycle().skip(1)).zip(part_states.chunks_exact_mut(len));
    let tasks = tasks.map(|((part, next), states)| PartTask { part, next, states }).collect();
    workers.run(tasks, |task: PartTask, scratch| {
        let part = task.part;
        isa.run(WithScratch { task, scratch })?;
        monitor(tiling.pairs(part.tile..part.tile + 1, part.head.head_rows.ranges, part.span))
    })?;

    let tiles = tiling.tiles();
    let state = state.get(kv_heads.len() * tiles * state_len(params))?;
    for state in state.chunks_exact_mut(state_len(params)).filter(|_| fresh) {
        softmax::reset(state, tiling.width);
    }
    for (&Part { head: HeadBlock { kv_head, .. }, tile, .. }, part_states) in
        parts.iter().zip(part_states.chunks_exact(len))
    {
        let state = &mut state[((kv_head - kv_heads.start) * tiles + tile) * state_len(params)..];
        let count = tiling.count(tile..tile + 1);
        for (lane, other) in part_states.chunks_exact(columns).take(count).enumerate() {
            let lanes = state.chunks_exact(tiling.width);
            row.iter_mut().zip(lanes).for_each(|(value, lanes)| *value = lanes[lane]);
            merge::merge(row, other);
            let lanes = state.chunks_exact_mut(tiling.width);
            row.iter().zip(lanes).for_each(|(value, lanes)| lanes[lane] = *value);
        }
    }
    Ok(())
}

/// Within each cell of a grid that has visible keys, from the first of them to the last. The grid
/// follows from the sizes alone.
fn spans(head: HeadBlock) -> Vec<Interval<Packed>> {
    let CpuParams { dims, tiling, .. } = head.params;
    let tiles = dims.batch * dims.kv_heads * tiling.tiles();
    let even = head.head_rows.rows.len().saturating_mul(tiles) / PARTS;
    let cell = even.clamp(*KEYS_PER_PART.start(), *KEYS_PER_PART.end()).next_power_of_two();
    let mut union = Union::default();
    head.head_rows.ranges.iter().for_each(|seen| union.add(seen));
    let mut spans: Vec<Interval<Packed>> = Vec::new();
    for run in union.into_runs(0) {
        for first in (run.start() / cell * cell..run.end()).step_by(cell) {
            let span = Interval::new(first, first + cell).intersect(run);
            match spans.last_mut().filter(|last| last.start() >= first) {
                Some(last) => *last = last.hull(span),
                None => spans.push(span),
            }
        }
    }
    spans
}

/// The parts of a task's scratch memory: queries, scores, statistics, means, masked values and masks.
fn scratch_lens(params: &CpuParams) -> [usize; 6] {
    let (Dimensions { head_dim, value_dim, .. }, width) = (params.dims, params.tiling.width);
    [
        width * head_dim,
        KEYS_PER_CHUNK * width,
        STATISTICS * width,
        width * value_dim,
        KEYS_PER_CHUNK * value_dim,
        MaskBuilder::scratch_len(params, KEYS_PER_CHUNK),
    ]
}

/// One tile of a K/V head's queries, and some neighbouring keys.
struct Part<'a> {
    head: HeadBlock<'a>,
    tile: usize,
    span: Interval<Packed>,
}

/// One thread's task.
struct PartTask<'a> {
    part: &'a Part<'a>,
    /// The part that is likely to follow on this thread, whose start is prefetched.
    next: &'a Part<'a>,
    /// Receives a row for each query: its running state over the part's keys.
    states: &'a mut [f32],
}

impl Vectorised for WithScratch<'_, PartTask<'_>> {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) -> Result<()> {
        let WithScratch { task: PartTask { part, next, states }, scratch } = self;
        let scratch = scratch.parts(scratch_lens(part.head.params))?;
        match (part.head.arrays.k.elements, part.head.arrays.v.elements) {
            (Floats::F16(k), Floats::F16(v)) => {
                part.attend(simd, Kv { k, v }, next, states, scratch)
            }
            (Floats::BF16(k), Floats::BF16(v)) => {
                part.attend(simd, Kv { k, v }, next, states, scratch)
            }
            (Floats::F32(k), Floats::F32(v)) => {
                part.attend(simd, Kv { k, v }, next, states, scratch)
            }
            _ => unreachable!("a block with rows has one precision"),
        }
        Ok(())
    }
}

impl Part<'_> {
    #[inline(always)]
    fn attend<'t, S: Simd, T: Stored>(
        &self,
        simd: S,
        Kv { k: keys, v: values }: Kv<&'t [T]>,
        next: &Self,
        states: &mut [f32],
        [queries, scores, statistics, means, masked, masks]: [&mut [f32]; 6],
    ) {
        let Self { head: head @ HeadBlock { params, kv_head, head_rows, .. }, tile, span } = *self;
        let (Dimensions { head_dim, value_dim, .. }, tiling) = (params.dims, &params.tiling);
        let (width, count) = (width::<S>(), tiling.count(tile..tile + 1));
        let (queries, means) = (&mut queries[..count * head_dim], &mut means[..count * value_dim]);
        for (query, row) in queries.chunks_exact_mut(head_dim).zip(tiling.queries(kv_head, tile)) {
            params.q.scale(simd, row, params.options.scale, query);
            decode_products::arrange::<S, T>(query);
        }
        let ranges = TileRanges::new(tiling, tile, head_rows.ranges, span);
        let mut masks = MaskBuilder::new(masks);
        softmax::reset(statistics, width);
        scores.fill(0.0);
        means.fill(0.0);
        // The prefetcher is paced by the bytes that the products read. Memory should stay busy
        // during the softmax too, so the softmax counts as a read of `SOFTMAX_BYTES` for each vector.
        let row_bytes = (head_dim + value_dim) * size_of::<T>();
        let reads = count.div_ceil(decode_products::QUERIES) as f32
            + (count.div_ceil(S::LEN) * SOFTMAX_BYTES) as f32 / row_bytes as f32;

        for piece in KeyChunks::new(std::slice::from_ref(&ranges), KEYS_PER_CHUNK, Cuts::FromStart)
        {
            let Some(mask) = masks.build(simd, head, tile, &ranges, piece) else { continue };
            let seen = mask.keys;
            let scores = &mut scores[..seen.len() * width];
            let from_seen = |all: &'t [T], HeadArray { columns, stride, .. }| StoredRows {
                elements: &all[seen.start() * stride..],
                columns,
                stride,
            };
            let (keys, values) = (from_seen(keys, head.arrays.k), from_seen(values, head.arrays.v));
            let score_tile = ScoreTile::new(head, tile, seen);
            let (of, first) = if piece.end() < span.end() {
                (head, piece.end())
            } else {
                (next.head, next.span.start())
            };
            let ahead = of.regions(Interval::new(first, first + KEYS_PER_CHUNK));
            let prefetcher = &mut StreamPrefetcher::new(ahead, reads);

            decode_products::scores(simd, keys, queries, scores, prefetcher);
            score_tile.adjust(simd, scores, mask.bias, &mut []);
            mask.hide(simd, scores, f32::NEG_INFINITY);
            let blend = match count <= S::LEN {
                true => weigh::<S, 1>(simd, scores, statistics, prefetcher),
                false => weigh::<S, VECTORS>(simd, scores, statistics, prefetcher),
            };
            score_tile.drop_out(simd, scores);

            // A weight of 0 does not hide a NaN or an infinity. If a masked value may hold one,
            // each query works on its own copy of the values, without those that it does not see.
            let together = mask.zero_hides(values);
            let lanes = if together { count } else { 1 };
            for (lane, means) in means.chunks_exact_mut(lanes * value_dim).enumerate() {
                let values = match together {
                    true => values,
                    false => seen_by(simd, &mask, lane, values, masked),
                };
                decode_products::weighted(simd, values, scores, lane, means, blend, prefetcher);
            }
        }

        let rows = states.chunks_exact_mut(STATISTICS + value_dim);
        for (lane, (state, means)) in rows.zip(means.chunks_exact(value_dim)).enumerate() {
            state[..STATISTICS].copy_from_slice(&[statistics[lane], statistics[width + lane]]);
            state[STATISTICS..].copy_from_slice(means);
        }
    }
}

/// The softmax of the first `USED` vectors of lanes, which keeps the prefetcher going.
#[inline(always)]
fn weigh<S: Simd, const USED: usize>(
    simd: S,
    scores: &mut [f32],
    statistics: &mut [f32],
    prefetcher: &mut StreamPrefetcher,
) -> Blend<S> {
    softmax::weigh::<S, USED>(
        simd,
        scores,
        statistics,
        #[inline(always)]
        |rows| prefetcher.follow(simd, rows * USED * SOFTMAX_BYTES),
    )
}

/// A copy of the values in `scratch`, with zeros for those that a lane does not see.
#[inline(always)]
fn seen_by<'a, S: Simd, T: Stored>(
    simd: S,
    mask: &TileMask,
    lane: usize,
    values: StoredRows<T>,
    scratch: &'a mut [f32],
) -> StoredRows<'a, T> {
    let columns = values.columns;
    let copy = &mut bytemuck::cast_slice_mut(scratch)[..mask.keys.len() * columns];
    for (index, copy) in copy.chunks_exact_mut(columns).enumerate() {
        let mut seen = [1.0; MAX_WIDTH];
        mask.hide_key(simd, index, &mut seen, 0.0);
        if seen[lane] == 0.0 {
            copy.fill(T::zeroed())
        } else {
            copy.copy_from_slice(values.row(index))
        }
    }
    StoredRows::contiguous(copy, columns)
}
