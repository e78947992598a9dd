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
    band::{reset, state_len},
    call::Visit,
    floats::Floats,
    isa::{MAX_WIDTH, Vectorised, width},
    math, partial,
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

    let len = tiling.lanes(0..1).count() * columns;
    let partials = partials.get(parts.len() * len + columns)?;
    let (row, partials) = partials.split_at_mut(columns);
    let tasks = parts.iter().zip(partials.chunks_exact_mut(len)).collect();
    workers.run(tasks, scratch_lens(call).iter().sum(), |(part, partials), scratch| {
        isa.run((part, partials, scratch));
        monitor(tiling.pairs(part.tile..part.tile + 1, part.visit.unit.ranges, part.span))
    })?;

    let tiles = tiling.tiles();
    let state = state.get(piece.len() * tiles * state_len(call))?;
    for (index, state) in state.chunks_exact_mut(state_len(call)).enumerate().filter(|_| fresh) {
        reset(call, piece.start + index / tiles, index % tiles, state);
    }
    for (&Part { visit: Visit { number, .. }, tile, .. }, partials) in
        parts.iter().zip(partials.chunks_exact(len))
    {
        let state = &mut state[((number - piece.start) * tiles + tile) * state_len(call)..];
        let count = tiling.lanes(tile..tile + 1).count();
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

/// The parts of a task's scratch memory: queries, scores, statistics and sums.
fn scratch_lens(call: &Call) -> [usize; 4] {
    let (Dimensions { head_dim, value_dim, .. }, width) = (call.dims, call.tiling.width);
    [width * head_dim, CHUNK * width, STATISTICS * width, width * value_dim]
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
        let (width, count) = (width::<S>(), tiling.lanes(tile..tile + 1).count());
        let [queries, scores, statistics, sums] = carve(scratch, scratch_lens(call));
        let (queries, sums) = (&mut queries[..count * head_dim], &mut sums[..count * value_dim]);
        for (query, row) in queries.chunks_exact_mut(head_dim).zip(tiling.array_rows(number, tile))
        {
            call.q.scale(simd, row * head_dim, call.options.scale, query);
        }
        let (sight, mut ranges) = (Sight::new(tiling, tile, unit.ranges, span), [span; MAX_WIDTH]);
        for (range, (_, row)) in ranges.iter_mut().zip(tiling.lanes(tile..tile + 1)) {
            *range = unit.ranges[row];
        }
        softmax::reset(statistics, width, std::iter::empty());
        scores.fill(0.0);
        sums.fill(0.0);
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
            spot.adjust(simd, scores, &mut []);
            sight.hide(simd, seen, scores, f32::NEG_INFINITY);
            let mut keep = [0.0; MAX_WIDTH];
            let factors = softmax::weigh(
                simd,
                scores,
                statistics,
                #[inline(always)]
                |rows| ahead.follow(simd, rows * SOFTMAX_BYTES),
            );
            math::store::<S>(factors, &mut keep);
            spot.drop_out(simd, scores);

            // Zero times NaN is NaN, so a query must not even touch the values that it does not see.
            let mut add = |lanes: Range<usize>, range: Interval<Packed>| {
                let skip = range.start().saturating_sub(seen.start());
                let weights = &scores[skip * width..][..range.len() * width];
                let sums = &mut sums[lanes.start * value_dim..lanes.end * value_dim];
                let values = (&values[skip * value_dim..], value_dim);
                stream::weighted(simd, values, (weights, lanes.start), (sums, &keep), ahead);
            };
            if ranges[..count].iter().all(|range| range.intersect(seen) == seen) {
                add(0..count, seen);
            } else {
                (0..count).for_each(|lane| add(lane..lane + 1, ranges[lane].intersect(seen)));
            }
        }

        let rows = partials.chunks_exact_mut(STATISTICS + value_dim);
        for (lane, (partial, sums)) in rows.zip(sums.chunks_exact(value_dim)).enumerate() {
            partial[..STATISTICS].copy_from_slice(&[statistics[lane], statistics[width + lane]]);
            partial[STATISTICS..].copy_from_slice(sums);
        }
    }
}
