//! The forward pass over one band: neighbouring tiles sweep over a block's keys, a chunk at a time.

use std::ops::Range;

use super::{
    Call,
    adjust::Spot,
    ahead::Trickle,
    blocking::{Blocking, MAX_BAND, MAX_CHUNK},
    call::Visit,
    isa::{MAX_WIDTH, Vectorised, width},
    mask::TileMask,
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
    kernel::{Finalized, Goal, Outputs, Softmax},
};

/// Values in one tile's running state.
pub(super) fn state_len(call: &Call) -> usize {
    (STATISTICS + call.dims.value_dim) * call.tiling.width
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
    pub(super) goal: Goal,
    /// `None` before the last block.
    pub(super) outlets: Option<Outputs<Outlet<'a>>>,
}

impl Vectorised for (Band<'_>, &mut [f32]) {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) {
        let (Band { visit, blocking, tiles, fresh, state, goal, outlets }, scratch) = self;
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
                softmax::reset(&mut state[index * state_len..][..state_len], width);
            }
            let sight = &mut sights[index];
            *sight = Sight::new(tiling, tile, unit.ranges, Interval::new(0, unit.rows.len()));
            span = span.hull(sight.any);
            if !sight.any.is_empty() {
                let queries = &mut queries[index * head_dim * width..][..head_dim * width];
                let factor = |lane| sight.sees_any(lane).then_some(call.options.scale);
                tiling.load(simd, call.q, (number, tile), factor, [rows, queries]);
            }
        }

        // Chunks lie on a fixed grid, so a row's sums do not depend on the tiles' bands.
        let (size, mut hidden) = (blocking.chunk, [0; MAX_CHUNK]);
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
                let (statistics, means) = state.split_at_mut(STATISTICS * width);
                let spot = Spot::new(visit, tile, seen);

                math::multiply::<S, ROWS>(simd, keys, queries, scores, ahead);
                let dense = spot.adjust(simd, scores, &mut [], &mut hidden);
                let mask = TileMask { sight, keys: seen, dense };
                mask.hide(simd, scores, f32::NEG_INFINITY);
                let blend = softmax::weigh(simd, scores, statistics, drop);
                spot.drop_out(simd, scores);
                softmax::add_weighted::<S, ROWS>(simd, &mask, (&values, scores), blend, means);
            }
        }

        let Some(mut outlets) = outlets else { return };
        for (tile, state) in tiles.zip(state.chunks_exact_mut(state_len)) {
            match goal {
                Goal::Partial => outlets.out.write(simd, (tiling, tile), state, rows),
                _ => finalize(simd, (visit, tile), state, &mut outlets, rows),
            }
        }
    }
}

/// Writes the results of a tile that has seen all its keys.
#[inline(always)]
fn finalize<S: Simd>(
    simd: S,
    (Visit { call, number, .. }, tile): (Visit, usize),
    state: &mut [f32],
    outlets: &mut Outputs<Outlet>,
    scratch: &mut [f32],
) {
    let (width, sinks, place) = (width::<S>(), call.options.sinks.as_ref(), (&call.tiling, tile));
    let (statistics, out) = state.split_at_mut(STATISTICS * width);
    let (mut shares, mut logs) = ([0.0; MAX_WIDTH], [0.0; MAX_WIDTH]);
    let mut saved = [0.0; Softmax::COLUMNS * MAX_WIDTH];
    for (lane, [_, head, _]) in call.queries(number, tile).enumerate() {
        let sink = sinks.map(|sinks| sinks[head]);
        let Finalized { softmax: Softmax { max, factor, sink }, share, lse } =
            Softmax::finalize(statistics[lane], statistics[width + lane], sink);
        (shares[lane], logs[lane]) = (share, lse);
        (saved[lane], saved[width + lane], saved[2 * width + lane]) = (max, factor, sink);
    }
    // Without a sink, the keys have all of the weight.
    if sinks.is_some() {
        math::scale(simd, out, math::load(simd, &shares));
    }
    let saved = &saved[..Softmax::COLUMNS * width];
    let arrays =
        Outputs { out: &*out, lse: &logs[..width], softmax: Some(saved), unrounded: Some(&*out) };
    let Outputs { out, lse, softmax, unrounded } = outlets.as_mut().zip(arrays);
    for (outlet, lanes) in [Some(out), Some(lse), softmax, unrounded].into_iter().flatten() {
        outlet.write(simd, place, lanes, scratch);
    }
}
