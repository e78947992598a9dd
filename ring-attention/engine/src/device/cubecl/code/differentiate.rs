//! The backward kernel.

use cubecl::prelude::*;

use super::{
    block::{CubeWork, Grid, RowMap, Seen, rounds, row, share},
    products::{Own, slot, square},
    rows::STATISTICS,
    scores::{Facts, Scoring, is_hidden},
    sums::Sums,
    sweep::{Sweep, any_shows},
    tile::Tile,
};
use crate::device::cubecl::tiling::Tiling;

/// The gradient that a launch makes. Cubes own queries for the first, and keys for the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Of {
    Queries,
    Keys,
    Values,
    Bias,
}

/// What the kernel reads of a row of queries.
#[derive(CubeType)]
struct Query {
    seen: Seen,
    max: f32,
    factor: f32,
    delta: f32,
    facts: Facts,
}

#[cube]
fn query<B: Float, V: Int>(
    row: usize,
    work: &CubeWork,
    grid: &Grid,
    statistics: &[f32],
    scoring: &Scoring<B, V>,
) -> Query {
    let place = work.queries.locate(row);
    let facts = scoring.facts(place - grid.origin);
    let at = STATISTICS * place;
    Query {
        seen: grid.seen(work, row),
        max: statistics[at],
        factor: statistics[at + 1],
        delta: statistics[at + 2],
        facts,
    }
}

/// The pair's weight for the values' gradient, or else the gradient of its score; and whether it is
/// hidden. `product` is q·k, and `upstream` the output's gradient times v.
#[cube]
fn weigh<B: Float, V: Int>(
    product: f32,
    upstream: f32,
    query: &Query,
    in_range: bool,
    position: u32,
    scoring: &Scoring<B, V>,
    #[comptime] of: Of,
) -> (f32, bool) {
    let (score, rate) = scoring.score(product, in_range, &query.facts, position);
    let mut weight = f32::exp(score - query.max) * query.factor;
    if comptime!(of == Of::Values) {
        weight = scoring.kept(weight, &query.facts, position);
    } else {
        weight *= scoring.kept(upstream * scoring.boost, &query.facts, position) - query.delta;
    }
    if comptime!(of == Of::Queries || of == Of::Keys) {
        weight *= rate;
    }
    (weight, is_hidden(score) || query.factor == 0.0)
}

/// Adds a block's share of one gradient to `target`. The `scored` arrays are q and k, and the
/// `valued` ones the output's gradient and v.
#[cube(launch)]
pub fn differentiate<E: Float, T: Float, B: Float, V: Int, N: Size>(
    own_scored: &[Vector<E, N>],
    own_valued: &[Vector<E, N>],
    scored: &[Vector<E, N>],
    valued: &[Vector<E, N>],
    statistics: &[f32],
    scoring: &Scoring<B, V>,
    grid: &Grid,
    target: &mut [f32],
    #[comptime] of: Of,
    #[comptime] tiling: Tiling,
    #[define(E, T, B, V)] _types: [ElemType; 4],
) {
    if grid.is_spare() {
        terminate!();
    }
    let by_query = comptime!(of == Of::Queries);
    let of_values = comptime!(of == Of::Values);
    let positions = comptime!(scoring.on.use_positions());
    let work = grid.work(by_query, tiling);
    let own_rows = rows(&work, by_query, false);
    if work.first >= own_rows.count {
        terminate!();
    }
    let mut sweep = Sweep::new(grid, &work);
    if !sweep.has_tile() {
        terminate!();
    }
    let own = work.first + row(tiling);
    let real = own < own_rows.count;
    let own_query = query::<B, V>(own, &work, grid, statistics, scoring);
    let own_position = grid.position(&work, own, positions);

    let mut scored_tile = Tile::<T, N>::new(tiling.head_dim, tiling);
    let mut valued_tile = Tile::<T, N>::new(tiling.value_dim, tiling);
    // The bias takes the gradients of the scores unrounded, so those go through the scratch.
    let of_bias = comptime!(of == Of::Bias);
    let mut scratch = square::<f32>(comptime!(tiling.side > 0 || of_bias), tiling);
    let mut weights = square::<T>(comptime!(!of_bias), tiling);
    let mut shown = Shared::<[u32]>::new_slice(1usize);
    shown[0] = 0;
    sync_cube();
    let scorer = Own::<T, N>::new::<E>(own_scored, &own_rows, work.first, &mut scored_tile);
    let valued_rows = rows(&work, by_query, true);
    let valuer = Own::<T, N>::new::<E>(own_valued, &valued_rows, work.first, &mut valued_tile);
    let columns = comptime!(if of_values { tiling.value_dim } else { tiling.head_dim });
    let mut sums = Sums::<N>::new(&scratch, columns, tiling);

    while sweep.has_tile() {
        let start = sweep.start;
        let end = sweep.end;
        let mut is_needed = true;
        if comptime!(scoring.on.is_dense()) {
            let mut shows = false;
            for index in 0..rounds(comptime!(tiling.scores()), tiling) {
                let other = start + share(index, tiling);
                if comptime!(by_query) {
                    shows = shows
                        || scoring.shows(&own_query.facts, grid.position(&work, other, positions));
                } else {
                    let facts = scoring.facts(work.queries.locate(other) - grid.origin);
                    shows = shows || scoring.shows(&facts, own_position);
                }
            }
            is_needed = any_shows(shows, start, &mut shown);
        }
        if is_needed {
            let weighs_scored = comptime!(of == Of::Queries || of == Of::Keys);
            scored_tile.fill::<E>(
                scored,
                &rows(&work, comptime!(!by_query), false),
                start,
                weighs_scored,
            );
            valued_tile.fill::<E>(
                valued,
                &rows(&work, comptime!(!by_query), true),
                start,
                of_values,
            );
            sync_cube();

            let products = scorer.times::<E>(own_scored, &scored_tile, &mut scratch);
            let upstream = if comptime!(of_values) {
                Array::<f32>::new(comptime!(tiling.scores()))
            } else {
                if comptime!(tiling.side > 0) {
                    sync_cube();
                }
                valuer.times::<E>(own_valued, &valued_tile, &mut scratch)
            };
            if comptime!(of_bias && tiling.side > 0) {
                sync_cube();
            }

            for index in 0..rounds(comptime!(tiling.scores()), tiling) {
                let other = start + share(index, tiling);
                let mut pull = 0.0f32;
                if comptime!(!of_values) {
                    pull = upstream[index];
                }
                let (weight, hidden) = if comptime!(by_query) {
                    let position = grid.position(&work, other, positions);
                    weigh::<B, V>(
                        products[index],
                        pull,
                        &own_query,
                        grid.sees(&own_query.seen, other),
                        position,
                        scoring,
                        of,
                    )
                } else {
                    let query = query::<B, V>(other, &work, grid, statistics, scoring);
                    weigh::<B, V>(
                        products[index],
                        pull,
                        &query,
                        grid.sees(&query.seen, own),
                        own_position,
                        scoring,
                        of,
                    )
                };
                let weight = if comptime!(of_values) {
                    valued_tile.spoil(weight, start, slot(index, tiling))
                } else {
                    scored_tile.spoil(weight, start, slot(index, tiling))
                };
                if share(index, tiling) < tiling.span {
                    let at = share(index, tiling) * comptime!(tiling.pitch()) + row(tiling);
                    let weight = select(hidden || other >= end, 0.0f32, weight);
                    if comptime!(of_bias) {
                        scratch[at] = weight;
                    } else {
                        weights[at] = T::cast_from(weight);
                    }
                }
            }
            sync_cube();

            if comptime!(of_bias) {
                // Several queries may share an element of the bias, so one thread does all the
                // additions for its key. It first adds up neighbours that share one, which keeps the
                // error of a long sum small.
                if real && share(0usize, tiling) == 0 {
                    let mut element =
                        scoring.facts(work.queries.locate(start) - grid.origin).grad_bias;
                    let mut sum = 0.0f32;
                    for other in 0..min(tiling.span, end - start) {
                        let facts = scoring.facts(work.queries.locate(start + other) - grid.origin);
                        if facts.grad_bias != element {
                            target[element + own_position as usize] += sum;
                            element = facts.grad_bias;
                            sum = 0.0f32;
                        }
                        sum += scratch[other * comptime!(tiling.pitch()) + row(tiling)];
                    }
                    target[element + own_position as usize] += sum;
                }
            } else if comptime!(of_values) {
                sums.add::<T>(&weights, &valued_tile);
            } else {
                sums.add::<T>(&weights, &scored_tile);
            }
            sync_cube();
        }
        sweep.advance(grid, &work, tiling);
    }

    if comptime!(!of_bias) {
        let origin = if comptime!(by_query) { grid.origin } else { 0usize.runtime() };
        let factor = if comptime!(of_values) { scoring.boost } else { scoring.scale };
        let at = (own_rows.locate(own) - origin) * columns;
        sums.write(target, at, real, factor, true);
    }
}

/// The K/V head's rows of q or of k; or if `valued`, of the output's gradient or of v.
#[cube]
fn rows(work: &CubeWork, #[comptime] of_queries: bool, #[comptime] valued: bool) -> RowMap {
    if comptime!(of_queries && valued) {
        work.grads.clone()
    } else if comptime!(of_queries) {
        work.queries.clone()
    } else if comptime!(valued) {
        work.values.clone()
    } else {
        work.keys.clone()
    }
}
