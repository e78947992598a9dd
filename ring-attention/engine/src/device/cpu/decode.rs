//! The forward pass for a few queries against many keys, which is bound by memory.
//!
//! So few queries would leave most lanes idle, and not repay the packing of the values. So here the
//! lanes of the two products hold the columns of a head. Keys and values are read where they lie, once
//! for all the heads of a tile. Between the products, the scores are a tile like any other.
//!
//! The keys are split among the threads at fixed places, and the parts merge in order.

use std::ops::Range;

use super::{
    blocking::MAX_CHUNK,
    decode_products,
    floats::Floats,
    isa::{MAX_WIDTH, Vectorised, width},
    mask::TileMask,
    merge,
    params::{CpuParams, HeadArray, HeadBlock},
    prefetch::StreamPrefetcher,
    q_block::state_len,
    score_options::ScoreTile,
    simd::Simd,
    softmax::{self, STATISTICS},
    stored::{Stored, StoredRows},
    tile::TileRanges,
    workers::{Workspace, carve},
};
use crate::{
    device::Monitor,
    error::Result,
    spec::{Dimensions, Interval, Packed},
};

/// The most tiles in a unit for which this kernel is the faster.
pub(super) const TILES: usize = 2;
/// Keys per task.
const PART: usize = 2048;
/// Keys per turn of the softmax.
const CHUNK: usize = 64;
/// About the bytes that a product reads in the time of one key's softmax.
const SOFTMAX_BYTES: usize = 128;

/// Folds a block into the running state of a `kv_heads`.
pub(super) fn update<'a>(
    Workspace { isa, workers, state, partials }: &mut Workspace,
    params: &CpuParams,
    kv_heads: Range<usize>,
    fresh: bool,
    heads: impl Iterator<Item = HeadBlock<'a>>,
    monitor: Monitor,
) -> Result<()> {
    let (tiling, columns) = (&params.tiling, STATISTICS + params.dims.value_dim);
    let mut parts = Vec::new();
    for head in heads {
        let ranges = head.unit.ranges.iter();
        let seen = ranges.fold(Interval::default(), |hull, &range| hull.hull(range));
        for first in (seen.start() / PART * PART..seen.end()).step_by(PART) {
            let span = Interval::new(first, first + PART).intersect(seen);
            let part = |tile| Part { head, tile, span };
            parts.extend((0..tiling.tiles()).map(part));
        }
    }

    let len = tiling.count(0..1) * columns;
    let partials = partials.get(parts.len() * len + columns)?;
    let (row, partials) = partials.split_at_mut(columns);
    let tasks = parts.iter().zip(partials.chunks_exact_mut(len)).collect();
    workers.run(tasks, scratch_lens(params).iter().sum(), |(part, partials), scratch| {
        isa.run((part, partials, scratch));
        monitor(tiling.pairs(part.tile..part.tile + 1, part.head.unit.ranges, part.span))
    })?;

    let tiles = tiling.tiles();
    let state = state.get(kv_heads.len() * tiles * state_len(params))?;
    for state in state.chunks_exact_mut(state_len(params)).filter(|_| fresh) {
        softmax::reset(state, tiling.width);
    }
    for (&Part { head: HeadBlock { number, .. }, tile, .. }, partials) in
        parts.iter().zip(partials.chunks_exact(len))
    {
        let state = &mut state[((number - kv_heads.start) * tiles + tile) * state_len(params)..];
        let count = tiling.count(tile..tile + 1);
        for (lane, other) in partials.chunks_exact(columns).take(count).enumerate() {
            let lanes = state.chunks_exact(tiling.width);
            row.iter_mut().zip(lanes).for_each(|(value, lanes)| *value = lanes[lane]);
            merge::merge(row, other);
            let lanes = state.chunks_exact_mut(tiling.width);
            row.iter().zip(lanes).for_each(|(value, lanes)| lanes[lane] = *value);
        }
    }
    Ok(())
}

/// The parts of a task's scratch memory: queries, scores, statistics, means, and masked values.
fn scratch_lens(params: &CpuParams) -> [usize; 5] {
    let (Dimensions { head_dim, value_dim, .. }, width) = (params.dims, params.tiling.width);
    [width * head_dim, CHUNK * width, STATISTICS * width, width * value_dim, CHUNK * value_dim]
}

/// One tile of a unit, and some neighbouring keys.
struct Part<'a> {
    head: HeadBlock<'a>,
    tile: usize,
    span: Interval<Packed>,
}

/// A part, the partial result for each of its queries, and scratch memory.
impl Vectorised for (&Part<'_>, &mut [f32], &mut [f32]) {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) {
        let (part, partials, scratch) = self;
        match (part.head.arrays.k.elements, part.head.arrays.v.elements) {
            (Floats::F16(k), Floats::F16(v)) => part.attend(simd, [k, v], partials, scratch),
            (Floats::BF16(k), Floats::BF16(v)) => part.attend(simd, [k, v], partials, scratch),
            (Floats::F32(k), Floats::F32(v)) => part.attend(simd, [k, v], partials, scratch),
            _ => unreachable!("a block with rows has one precision"),
        }
    }
}

impl Part<'_> {
    #[inline(always)]
    fn attend<'t, S: Simd, T: Stored>(
        &self,
        simd: S,
        [keys, values]: [&'t [T]; 2],
        partials: &mut [f32],
        scratch: &mut [f32],
    ) {
        let Self { head: head @ HeadBlock { params, number, unit, .. }, tile, span } = *self;
        let (Dimensions { head_dim, value_dim, .. }, tiling) = (params.dims, &params.tiling);
        let (width, count) = (width::<S>(), tiling.count(tile..tile + 1));
        let [queries, scores, statistics, means, masked] = carve(scratch, scratch_lens(params));
        let (queries, means) = (&mut queries[..count * head_dim], &mut means[..count * value_dim]);
        for (query, row) in queries.chunks_exact_mut(head_dim).zip(tiling.queries(number, tile)) {
            params.q.scale(simd, row, params.options.scale, query);
        }
        let (ranges, mut hidden) =
            (TileRanges::new(tiling, tile, unit.ranges, span), [0; MAX_CHUNK]);
        softmax::reset(statistics, width);
        scores.fill(0.0);
        means.fill(0.0);
        // Memory must not lie idle during the softmax, so that too is upstream a part of the fetching.
        let row_bytes = (head_dim + value_dim) * size_of::<T>();
        let reads = count.div_ceil(decode_products::QUERIES) as f32
            + SOFTMAX_BYTES as f32 / row_bytes as f32;

        for first in (span.start()..span.end()).step_by(CHUNK) {
            let seen = ranges.within(Interval::new(first, first + CHUNK));
            if seen.is_empty() {
                continue;
            }
            let scores = &mut scores[..seen.len() * width];
            let from_seen = |all: &'t [T], HeadArray { columns, stride, .. }| StoredRows {
                elements: &all[seen.start() * stride..],
                columns,
                stride,
            };
            let (keys, values) = (from_seen(keys, head.arrays.k), from_seen(values, head.arrays.v));
            let score_tile = ScoreTile::new(head, tile, seen);
            let next = Interval::new(seen.start() + CHUNK, seen.start() + 2 * CHUNK);
            let prefetcher = &mut StreamPrefetcher::new(head.regions(next), reads);

            decode_products::scores(simd, keys, queries, scores, prefetcher);
            let dense = score_tile.adjust(simd, scores, &mut [], &mut hidden);
            let mask = TileMask { ranges: &ranges, keys: seen, dense };
            mask.hide(simd, scores, f32::NEG_INFINITY);
            let blend = softmax::weigh(
                simd,
                scores,
                statistics,
                #[inline(always)]
                |rows| prefetcher.follow(simd, rows * SOFTMAX_BYTES),
            );
            score_tile.drop_out(simd, scores);

            // Where a weight of 0 would not hide a value, each query gets its own copy of the values.
            let together = mask.zero_hides(values);
            let lanes = if together { count } else { 1 };
            for (number, means) in means.chunks_exact_mut(lanes * value_dim).enumerate() {
                let values = match together {
                    true => values,
                    false => seen_by(simd, &mask, number, values, masked),
                };
                let weights = (&*scores, number);
                decode_products::weighted(simd, values, weights, (means, blend), prefetcher);
            }
        }

        let rows = partials.chunks_exact_mut(STATISTICS + value_dim);
        for (lane, (partial, means)) in rows.zip(means.chunks_exact(value_dim)).enumerate() {
            partial[..STATISTICS].copy_from_slice(&[statistics[lane], statistics[width + lane]]);
            partial[STATISTICS..].copy_from_slice(means);
        }
    }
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
