//! The forward pass for a few queries against many keys, which is bound by memory.
//!
//! So few queries would leave most lanes idle, and not repay the packing of the values. So here the
//! lanes of the two products hold the columns of a head. Keys and values are read where they lie, once
//! for all the heads of a tile. Between the products, the scores are a tile like any other.
//!
//! The keys are split among the threads at fixed places, and the parts merge in order.

use std::ops::Range;

use super::{
    Call, Cpu,
    adjust::Spot,
    ahead::Ahead,
    band::state_len,
    blocking::MAX_CHUNK,
    call::Visit,
    floats::Floats,
    isa::{MAX_WIDTH, Vectorised, width},
    mask::TileMask,
    partial,
    simd::Simd,
    softmax::{self, STATISTICS},
    stored::Stored,
    stream,
    tile::Sight,
    workers::carve,
};
use crate::{
    Dimensions, Result,
    interval::{Interval, Packed},
    kernel::Monitor,
};

/// The most tiles in a unit for which this kernel is the faster.
pub(super) const TILES: usize = 2;
/// Keys per task.
const PART: usize = 2048;
/// Keys per turn of the softmax.
const CHUNK: usize = 64;
/// About the bytes that a product reads in the time of one key's softmax.
const SOFTMAX_BYTES: usize = 128;

/// Folds a block into the running state of a `piece`.
pub(super) fn update<'a>(
    Cpu { isa, workers, state, partials, .. }: &mut Cpu,
    call: &Call,
    (piece, fresh): (Range<usize>, bool),
    visits: impl Iterator<Item = Visit<'a>>,
    monitor: Monitor,
) -> Result<()> {
    let (tiling, columns) = (&call.tiling, STATISTICS + call.dims.value_dim);
    let mut parts = Vec::new();
    for visit in visits {
        let ranges = visit.unit.ranges.iter();
        let seen = ranges.fold(Interval::default(), |hull, &range| hull.hull(range));
        for first in (seen.start() / PART * PART..seen.end()).step_by(PART) {
            let span = Interval::new(first, first + PART).intersect(seen);
            let part = |tile| Part { visit, tile, span };
            parts.extend((0..tiling.tiles()).map(part));
        }
    }

    let len = tiling.count(0..1) * columns;
    let partials = partials.get(parts.len() * len + columns)?;
    let (row, partials) = partials.split_at_mut(columns);
    let tasks = parts.iter().zip(partials.chunks_exact_mut(len)).collect();
    workers.run(tasks, scratch_lens(call).iter().sum(), |(part, partials), scratch| {
        isa.run((part, partials, scratch));
        monitor(tiling.pairs(part.tile..part.tile + 1, part.visit.unit.ranges, part.span))
    })?;

    let tiles = tiling.tiles();
    let state = state.get(piece.len() * tiles * state_len(call))?;
    for state in state.chunks_exact_mut(state_len(call)).filter(|_| fresh) {
        softmax::reset(state, tiling.width);
    }
    for (&Part { visit: Visit { number, .. }, tile, .. }, partials) in
        parts.iter().zip(partials.chunks_exact(len))
    {
        let state = &mut state[((number - piece.start) * tiles + tile) * state_len(call)..];
        let count = tiling.count(tile..tile + 1);
        for (lane, other) in partials.chunks_exact(columns).take(count).enumerate() {
            let lanes = state.chunks_exact(tiling.width);
            row.iter_mut().zip(lanes).for_each(|(value, lanes)| *value = lanes[lane]);
            partial::merge(row, other);
            let lanes = state.chunks_exact_mut(tiling.width);
            row.iter().zip(lanes).for_each(|(value, lanes)| lanes[lane] = *value);
        }
    }
    Ok(())
}

/// The parts of a task's scratch memory: queries, scores, statistics, means, and masked values.
fn scratch_lens(call: &Call) -> [usize; 5] {
    let (Dimensions { head_dim, value_dim, .. }, width) = (call.dims, call.tiling.width);
    [width * head_dim, CHUNK * width, STATISTICS * width, width * value_dim, CHUNK * value_dim]
}

/// One tile of a unit, and some neighbouring keys.
struct Part<'a> {
    visit: Visit<'a>,
    tile: usize,
    span: Interval<Packed>,
}

/// A part, the partial result for each of its queries, and scratch memory.
impl Vectorised for (&Part<'_>, &mut [f32], &mut [f32]) {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) {
        let (part, partials, scratch) = self;
        match (part.visit.keys, part.visit.values) {
            (Floats::F16(k), Floats::F16(v)) => part.attend(simd, [k, v], partials, scratch),
            (Floats::BF16(k), Floats::BF16(v)) => part.attend(simd, [k, v], partials, scratch),
            (Floats::F32(k), Floats::F32(v)) => part.attend(simd, [k, v], partials, scratch),
            _ => unreachable!("a block with rows has one precision"),
        }
    }
}

impl Part<'_> {
    #[inline(always)]
    fn attend<S: Simd, T: Stored>(
        &self,
        simd: S,
        [keys, values]: [&[T]; 2],
        partials: &mut [f32],
        scratch: &mut [f32],
    ) {
        let Self { visit: visit @ Visit { call, number, unit, .. }, tile, span } = *self;
        let (Dimensions { head_dim, value_dim, .. }, tiling) = (call.dims, &call.tiling);
        let (width, count) = (width::<S>(), tiling.count(tile..tile + 1));
        let [queries, scores, statistics, means, masked] = carve(scratch, scratch_lens(call));
        let (queries, means) = (&mut queries[..count * head_dim], &mut means[..count * value_dim]);
        for (query, row) in queries.chunks_exact_mut(head_dim).zip(tiling.array_rows(number, tile))
        {
            call.q.scale(simd, row * head_dim, call.options.scale, query);
        }
        let (sight, mut hidden) = (Sight::new(tiling, tile, unit.ranges, span), [0; MAX_CHUNK]);
        softmax::reset(statistics, width);
        scores.fill(0.0);
        means.fill(0.0);
        // Memory must not lie idle during the softmax, so that too is given a part of the fetching.
        let row_bytes = (head_dim + value_dim) * size_of::<T>();
        let reads =
            count.div_ceil(stream::QUERIES) as f32 + SOFTMAX_BYTES as f32 / row_bytes as f32;

        for first in (span.start()..span.end()).step_by(CHUNK) {
            let seen = sight.within(Interval::new(first, first + CHUNK));
            if seen.is_empty() {
                continue;
            }
            let (row, scores) = (unit.rows.start + seen.start(), &mut scores[..seen.len() * width]);
            let (keys, values) = (&keys[row * head_dim..], &values[row * value_dim..]);
            let spot = Spot::new(visit, tile, seen);
            let chunks = [(keys, CHUNK * head_dim), (values, CHUNK * value_dim)];
            let ahead = &mut Ahead::new(chunks, reads);

            stream::scores(simd, (keys, head_dim), queries, scores, ahead);
            let dense = spot.adjust(simd, scores, &mut [], &mut hidden);
            let mask = TileMask { sight: &sight, keys: seen, dense };
            mask.hide(simd, scores, f32::NEG_INFINITY);
            let blend = softmax::weigh(
                simd,
                scores,
                statistics,
                #[inline(always)]
                |rows| ahead.follow(simd, rows * SOFTMAX_BYTES),
            );
            spot.drop_out(simd, scores);

            // Where a weight of 0 would not hide a value, each query gets its own copy of the values.
            let together = mask.zero_hides(values, value_dim);
            let lanes = if together { count } else { 1 };
            for (number, means) in means.chunks_exact_mut(lanes * value_dim).enumerate() {
                let values = match together {
                    true => values,
                    false => seen_by(simd, (&mask, number), (values, value_dim), masked),
                };
                let weights = (&*scores, number);
                stream::weighted(simd, (values, value_dim), weights, (means, blend), ahead);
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
    (mask, lane): (&TileMask, usize),
    (values, columns): (&[T], usize),
    scratch: &'a mut [f32],
) -> &'a [T] {
    let copy = &mut bytemuck::cast_slice_mut(scratch)[..mask.keys.len() * columns];
    let rows = copy.chunks_exact_mut(columns).zip(values.chunks_exact(columns));
    for (index, (copy, row)) in rows.enumerate() {
        let mut seen = [1.0; MAX_WIDTH];
        mask.hide_key(simd, index, &mut seen, 0.0);
        if seen[lane] == 0.0 { copy.fill(T::zeroed()) } else { copy.copy_from_slice(row) }
    }
    copy
}
