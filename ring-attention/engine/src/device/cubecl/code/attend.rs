//! The forward kernel.

use cubecl::prelude::*;

use super::{
    block::{Grid, rounds, row, share},
    products::{Own, slot, square},
    scores::{Scoring, is_hidden},
    sums::Sums,
    sweep::{Sweep, any_shows},
    tile::Tile,
};
use crate::device::cubecl::tiling::Tiling;
use crate::spec::{Quantization, STATE_HEADER};

/// Matrix fragments are slow to scale, so a row's weights stay under an earlier maximum until a score
/// is this much higher. They are then at most e⁵, which f16 holds.
pub const SLACK: f32 = 5.0;

/// Writes the [running states](STATE_HEADER) of a chunk of heads over a block, as `[split][row]`.
///
/// Weights are multiplied by `damping`, a power of two, so that the sums of values cannot overflow.
/// The `slack` is [`SLACK`], or 0 where the maxima must be exact or the sums are cheap to scale.
#[cube(launch)]
pub fn attend<E: Float, T: Float, B: Float, V: Int, K: Numeric, N: Size, M: Size>(
    q: &[Vector<E, N>],
    k: &[Vector<K, M>],
    v: &[Vector<K, M>],
    scoring: &Scoring<B, V>,
    grid: &Grid,
    parts: &mut [f32],
    damping: f32,
    slack: f32,
    #[comptime] tiling: Tiling,
    #[comptime] quantization: Option<Quantization>,
    #[define(E, T, B, V)] _types: [ElemType; 4],
    #[define(K)] _stored: ElemType,
) {
    if grid.is_spare() {
        terminate!();
    }
    let matrices = comptime!(tiling.side > 0);
    let positions = comptime!(scoring.on.use_positions());
    let work = grid.work(true, tiling);
    let query = work.first + row(tiling);
    let seen = grid.seen(&work, query);
    let place = work.queries.locate(query) - grid.origin;
    let facts = scoring.facts(place);

    let mut keys = Tile::<T, N>::new(tiling.head_dim, tiling);
    let mut values = Tile::<T, N>::new(tiling.value_dim, tiling);
    let mut scratch = square::<f32>(matrices, tiling);
    let mut weights = square::<T>(true, tiling);
    let mut lanes = Shared::<[f32]>::new_slice(comptime!(tiling.threads()));
    // One more than the start of the last tile in which any row had to scale its sums.
    let mut outgrown = Shared::<[u32]>::new_slice(1usize);
    outgrown[0] = 0;
    let mut shown = Shared::<[u32]>::new_slice(1usize);
    shown[0] = 0;
    sync_cube();
    let own = Own::<T, N>::new::<E>(q, &work.queries, work.first, &mut keys);
    let mut sums = Sums::<N>::new(&scratch, tiling.value_dim, tiling);
    let mut top = scoring.minus_infinity;
    let mut total = 0.0f32;
    // The total of the weights after rounding, as the values were multiplied by them. Their mean
    // divides by this total, so that an offset that all values share comes through exactly.
    let mut applied = 0.0f32;

    let mut sweep = Sweep::new(grid, &work);
    while sweep.has_tile() {
        let start = sweep.start;
        let stop = min(sweep.end, start + tiling.span);
        let mut is_needed = true;
        if comptime!(scoring.on.is_dense()) {
            let mut shows = false;
            for index in 0..rounds(comptime!(tiling.scores()), tiling) {
                let position = grid.position(&work, start + share(index, tiling), positions);
                shows = shows || scoring.shows(&facts, position);
            }
            is_needed = any_shows(shows, start, &mut shown);
        }
        if is_needed {
            keys.fill_keys::<K, M>(k, grid, &work, start, false, quantization);
            values.fill_keys::<K, M>(v, grid, &work, start, true, quantization);
            sync_cube();

            let mut scores = own.times::<E>(q, &keys, &mut scratch);
            let mut highest = scoring.minus_infinity;
            for index in 0..rounds(comptime!(tiling.scores()), tiling) {
                let key = start + share(index, tiling);
                let position = grid.position(&work, key, positions);
                let (score, _) = scoring.score(
                    scores[index],
                    key < stop && grid.sees(&seen, key),
                    &facts,
                    position,
                );
                scores[index] = score;
                highest = max(highest, score);
            }

            let bound = top + slack;
            // The outer test is made when the kernel is compiled.
            #[allow(clippy::collapsible_if)]
            if comptime!(matrices) {
                if highest > bound && !is_hidden(top) {
                    outgrown[0] = start as u32 + 1;
                }
            }
            if comptime!(matrices || tiling.lanes > 1) {
                lanes[UNIT_POS as usize] = highest;
                sync_cube();
                for lane in 0..tiling.lanes {
                    highest = max(highest, lanes[lane * tiling.rows + row(tiling)]);
                }
            }
            let factor =
                select(highest > bound && !is_hidden(top), f32::exp(top - highest), 1.0f32);
            top = select(highest > bound, highest, top);
            total *= factor;
            applied *= factor;
            if comptime!(matrices) {
                if outgrown[0] == start as u32 + 1 {
                    sums.scale(factor);
                }
            } else {
                sums.scale(factor);
            }

            for index in 0..rounds(comptime!(tiling.scores()), tiling) {
                let key = share(index, tiling);
                let hidden = is_hidden(scores[index]);
                let weight = f32::exp(scores[index] - top);
                total += select(hidden, 0.0f32, weight);
                applied += select(hidden, 0.0f32, f32::cast_from(T::cast_from(weight * damping)));
                let position = grid.position(&work, start + key, positions);
                let kept = scoring.kept(weight * damping, &facts, position);
                let kept = select(hidden, 0.0f32, values.spoil(kept, start, slot(index, tiling)));
                if key < tiling.span {
                    weights[key * comptime!(tiling.pitch()) + row(tiling)] = T::cast_from(kept);
                }
            }
            sync_cube();
            sums.add::<T>(&weights, &values);
            sync_cube();
        }
        sweep.advance(grid, &work, tiling);
    }

    let real = query < work.queries.count;
    let rows = (grid.end_head - grid.first_head) * work.queries.count;
    let at = (work.split * rows + place) * comptime!(STATE_HEADER + tiling.value_dim);
    total = over_lanes(total, &mut lanes, tiling);
    applied = over_lanes(applied, &mut lanes, tiling);
    if real && share(0usize, tiling) == 0 {
        parts[at] = select(is_hidden(top), f32::MIN, top);
        parts[at + 1] = total;
    }
    let factor = scoring.boost / select(total == 0.0, 1.0f32, applied);
    sums.write(parts, at + STATE_HEADER, real, factor, false);
}

/// The sum of a value over the threads that share a row.
#[cube]
fn over_lanes(own: f32, lanes: &mut Shared<[f32]>, #[comptime] tiling: Tiling) -> f32 {
    lanes[UNIT_POS as usize] = own;
    sync_cube();
    let mut sum = 0.0f32;
    for lane in 0..tiling.lanes {
        sum += lanes[lane * tiling.rows + row(tiling)];
    }
    sync_cube();
    sum
}
