//! The forward pass over one band: neighbouring tiles sweep over a block's keys, a chunk at a time.

use std::ops::Range;

use super::{
    Call,
    adjust::Spot,
    ahead::Trickle,
    blocking::{Blocking, MAX_BAND},
    call::Visit,
    isa::{MAX_WIDTH, Vectorised, width},
    math,
    outlet::Outlet,
    simd::Simd,
    softmax::{self, Chunk, STATISTICS},
    tile::Sight,
    workers::carve,
};
use crate::{
    Dimensions,
    interval::{Interval, Packed},
};

/// Values in one tile's running state.
pub(super) fn state_len(call: &Call) -> usize {
    (STATISTICS + call.dims.value_dim) * call.tiling.width
}

/// Makes `state` that of a tile of unit `number` before it has seen any key.
#[inline(always)]
pub(super) fn reset(call: &Call, number: usize, tile: usize, state: &mut [f32]) {
    let sinks = call.options.sinks.iter();
    let sinks = sinks.flat_map(|sinks| call.queries(number, tile).map(|[_, head, _]| sinks[head]));
    softmax::reset(state, call.tiling.width, sinks);
}

/// In the order in which a [`Band`] carves them.
pub(super) fn scratch_lens(call: &Call, Blocking { chunk, band }: Blocking) -> [usize; 7] {
    let (Dimensions { head_dim, value_dim, .. }, width) = (call.dims, call.tiling.width);
    [
        band * head_dim * width,
        band * state_len(call),
        chunk * width,
        state_len(call).max(head_dim * width),
        chunk * head_dim,
        chunk * value_dim,
        chunk * value_dim,
    ]
}

pub(super) struct Band<'a> {
    pub(super) visit: Visit<'a>,
    pub(super) blocking: Blocking,
    pub(super) tiles: Range<usize>,
    /// Whether the running state still has to be reset.
    pub(super) fresh: bool,
    /// `None` if it need not outlast this block.
    pub(super) state: Option<&'a mut [f32]>,
    /// After the last block: for the output and the log-sum-exp, or for partial results alone.
    pub(super) outlets: Option<(Outlet<'a>, Option<Outlet<'a>>)>,
}

impl Vectorised for (Band<'_>, &mut [f32]) {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) {
        let (Band { visit, blocking, tiles, fresh, state, outlets }, scratch) = self;
        let Visit { call, number, unit, .. } = visit;
        let (head_dim, tiling) = (call.dims.head_dim, &call.tiling);
        let (width, state_len) = (width::<S>(), state_len(call));
        let [queries, passing, scores, rows, wide_keys, wide_values, strips] =
            carve(scratch, scratch_lens(call, blocking));
        let state = state.unwrap_or(passing);

        let mut sights = [Sight::blind(); MAX_BAND];
        let mut span = Interval::<Packed>::default();
        for (index, tile) in tiles.clone().enumerate() {
            if fresh {
                reset(call, number, tile, &mut state[index * state_len..][..state_len]);
            }
            let sight = &mut sights[index];
            *sight = Sight::new(tiling, tile, unit.ranges, Interval::new(0, unit.rows.len()));
            span = span.hull(sight.any);
            if !sight.any.is_empty() {
                let queries = &mut queries[index * head_dim * width..][..head_dim * width];
                let q = (call.q, call.options.scale);
                tiling.load(simd, q, (number, tile, sight), [rows, queries]);
            }
        }

        // Chunks lie on a fixed grid, so a row's sums do not depend on the tiles' bands.
        let size = blocking.chunk;
        for first in (span.start() / size * size..span.end()).step_by(size) {
            let chunk = Interval::new(first, first + size).intersect(span);
            let [keys, values] = visit.widen(simd, chunk, [wide_keys, wide_values]);
            let values = (values, call.dims.value_dim);
            let values = Chunk::new::<S, ROWS>(simd, values, chunk.start(), strips);
            let next = Interval::new(first + size, first + 2 * size).intersect(span);
            let turns = Sight::rows(&sights[..tiles.len()], chunk) / ROWS;
            let ahead = &mut Trickle::new(visit.bytes(next), turns);

            for (index, tile) in tiles.clone().enumerate() {
                let (sight, seen) = (&sights[index], sights[index].within(chunk));
                if seen.is_empty() {
                    continue;
                }
                let keys = &keys[(seen.start() - chunk.start()) * head_dim..];
                let queries = &queries[index * head_dim * width..][..head_dim * width];
                let scores = &mut scores[..seen.len() * width];
                let state = &mut state[index * state_len..][..state_len];
                let (statistics, sums) = state.split_at_mut(STATISTICS * width);
                let spot = Spot::new(visit, tile, seen);

                math::multiply::<S, ROWS>(simd, keys, queries, scores, ahead);
                spot.adjust(simd, scores, &mut []);
                sight.hide(simd, seen, scores, f32::NEG_INFINITY);
                let keep = softmax::weigh(simd, scores, statistics, drop);
                spot.drop_out(simd, scores);
                softmax::add_weighted::<S, ROWS>(
                    simd,
                    (sight, seen),
                    (&values, scores),
                    keep,
                    sums,
                );
            }
        }

        let Some((mut out, mut lse)) = outlets else { return };
        for (tile, state) in tiles.zip(state.chunks_exact_mut(state_len)) {
            let Some(lse) = &mut lse else {
                out.write(simd, (tiling, tile), state, rows);
                continue;
            };
            let (mut totals, mut logs) = ([1.0; MAX_WIDTH], [0.0; MAX_WIDTH]);
            for lane in 0..width {
                (totals[lane], logs[lane]) = softmax::conclude(state, width, lane);
            }
            let sums = &mut state[STATISTICS * width..];
            math::divide(simd, sums, math::load(simd, &totals));
            out.write(simd, (tiling, tile), sums, rows);
            lse.write(simd, (tiling, tile), &logs[..width], rows);
        }
    }
}
