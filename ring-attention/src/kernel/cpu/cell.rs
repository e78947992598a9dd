//! The backward pass over one cell: some tiles of queries against some keys.
//!
//! The weights P are recomputed from the log-sum-exp. With δ = dO·O - dlse for each row,
//!
//! ```text
//! dP = dO Vᵀ    dS = P ∘ (dP - δ)    dQ = dS K    dK = dSᵀ Q    dV = Pᵀ dO
//! ```
//!
//! The first three have queries in the lanes, as the forward pass has. The last two sum over queries,
//! so they take a few tiles at once and have a head's columns in the lanes.
#![allow(clippy::needless_range_loop)]

use std::{ops::Range, sync::atomic::AtomicU32};

use fearless_simd::prelude::*;

use super::{
    Call,
    adjust::Spot,
    floats::Floats,
    functions::exp,
    isa::{VECTORS, Vectorised, width},
    math::{self, load, store},
    softmax::{self, Chunk},
    tile::Sight,
    workers::carve,
};
use crate::{
    Dimensions, Result,
    interval::{Interval, Packed},
    kernel::{Monitor, Unit},
};

/// Tiles that share each chunk of keys.
const BAND: usize = 16;
/// Tiles whose weights are summed into the keys' gradients in one product.
const GROUP: usize = 4;
const CHUNK: usize = 96;

/// Rows of a tile's state before the gradient of its queries: the log-sum-exp and δ.
pub(super) const STATISTICS: usize = 2;

/// Values in one tile's state.
pub(super) fn state_len(call: &Call) -> usize {
    (STATISTICS + call.dims.head_dim) * call.tiling.width
}

/// In the order in which [`Cell`] carves them.
fn scratch_lens(call: &Call) -> [usize; 12] {
    let (Dimensions { head_dim, value_dim, .. }, width) = (call.dims, call.tiling.width);
    let [of_keys, of_values] = [head_dim, value_dim].map(|columns| columns.next_multiple_of(width));
    let (lanes, weights) = (BAND * width, GROUP * CHUNK * width);
    [
        lanes * head_dim,
        lanes * value_dim,
        lanes * of_keys,
        lanes * of_values,
        CHUNK * of_keys,
        CHUNK * of_values,
        weights,
        weights,
        CHUNK * width,
        CHUNK * head_dim,
        CHUNK * value_dim,
        CHUNK * head_dim,
    ]
}

pub(super) fn scratch_len(call: &Call) -> usize {
    scratch_lens(call).iter().sum()
}

/// What all the cells of a block have in common.
pub(super) struct Shared<'a> {
    pub(super) call: &'a Call<'a>,
    pub(super) keys: Floats<'a>,
    pub(super) values: Floats<'a>,
    pub(super) grad_out: Floats<'a>,
    pub(super) wants_q: bool,
    pub(super) bias: Option<&'a [AtomicU32]>,
    pub(super) monitor: Monitor<'a>,
}

pub(super) struct Cell<'a> {
    pub(super) shared: &'a Shared<'a>,
    /// The unit's number in the whole batch.
    pub(super) number: usize,
    pub(super) unit: &'a Unit<'a>,
    pub(super) tiles: Range<usize>,
    pub(super) keys: Interval<Packed>,
    /// Of the cell's tiles.
    pub(super) state: &'a mut [f32],
    /// The gradients of the cell's keys, and of its values.
    pub(super) sums: [Option<&'a mut [f32]>; 2],
}

/// One of the two products that sum over queries: dK from dS and Q, or dV from P and dO.
struct Across<'a> {
    columns: usize,
    /// A band's rows of Q or dO, as `[panel][tile][lane][column within the panel]`.
    panels: &'a mut [f32],
    /// A chunk's sums, as `[panel][key][column within the panel]`.
    partial: &'a mut [f32],
    sums: &'a mut [f32],
}

impl Across<'_> {
    /// Takes a tile's rows, from their transpose.
    #[inline(always)]
    fn load<S: Simd>(&mut self, index: usize, transposed: &[f32]) {
        let width = width::<S>();
        for (panel, columns) in transposed.chunks(width * width).enumerate() {
            let panel = &mut self.panels[(panel * BAND + index) * width * width..][..width * width];
            panel.fill(0.0);
            for (column, lanes) in columns.chunks_exact(width).enumerate() {
                for lane in 0..width {
                    panel[lane * width + column] = lanes[lane];
                }
            }
        }
    }

    /// Adds the product for some `tiles` of the band and some `rows` of the chunk.
    #[inline(always)]
    fn multiply<S: Simd, const ROWS: usize>(
        &mut self,
        simd: S,
        weights: &[f32],
        tiles: Range<usize>,
        rows: Range<usize>,
    ) {
        let width = width::<S>();
        let panels = self.panels.chunks_exact(BAND * width * width);
        for (panel, partial) in panels.zip(self.partial.chunks_exact_mut(CHUNK * width)) {
            let panel = &panel[tiles.start * width * width..tiles.end * width * width];
            let partial = &mut partial[rows.start * width..rows.end * width];
            math::multiply_across::<S, ROWS>(
                simd,
                (&weights[rows.start * width..], CHUNK * width),
                panel,
                partial,
            );
        }
    }

    /// Moves the chunk's sums to the cell's `rows`.
    #[inline(always)]
    fn flush<S: Simd>(&mut self, rows: Range<usize>) {
        let width = width::<S>();
        let sums = &mut self.sums[rows.start * self.columns..rows.end * self.columns];
        for (key, row) in sums.chunks_exact_mut(self.columns).enumerate() {
            for (panel, sums) in row.chunks_mut(width).enumerate() {
                let partial = &mut self.partial[(panel * CHUNK + key) * width..][..width];
                if let Some(sums) = sums.get_mut(..width) {
                    (0..width).for_each(|column| sums[column] += partial[column]);
                } else {
                    sums.iter_mut().zip(&*partial).for_each(|(sum, term)| *sum += term);
                }
                partial.fill(0.0);
            }
        }
    }
}

impl Vectorised for (Cell<'_>, &mut [f32]) {
    type Output = Result<()>;

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) -> Result<()> {
        let (
            Cell { shared, number, unit, tiles, keys, state, sums: [of_keys, of_values] },
            scratch,
        ) = self;
        let (call, width) = (shared.call, width::<S>());
        let (Dimensions { head_dim, value_dim, .. }, tiling) = (call.dims, &call.tiling);
        let [
            queries,
            grads,
            q_panels,
            grad_panels,
            k_partial,
            v_partial,
            weights,
            slopes,
            softcap,
            wide_keys,
            wide_values,
            strips,
        ] = carve(scratch, scratch_lens(call));
        k_partial.fill(0.0);
        v_partial.fill(0.0);
        let mut across = [
            of_keys.map(|sums| Across {
                columns: head_dim,
                panels: q_panels,
                partial: k_partial,
                sums,
            }),
            of_values.map(|sums| Across {
                columns: value_dim,
                panels: grad_panels,
                partial: v_partial,
                sums,
            }),
        ];
        let (q_len, grad_len, state_len) = (head_dim * width, value_dim * width, state_len(call));

        for (first, state) in tiles.clone().step_by(BAND).zip(state.chunks_mut(BAND * state_len)) {
            let count = BAND.min(tiles.end - first);
            let mut sights = [Sight::blind(); BAND];
            let mut span = Interval::<Packed>::default();
            for (index, sight) in sights[..count].iter_mut().enumerate() {
                *sight = Sight::new(tiling, first + index, unit.ranges, keys);
                span = span.hull(sight.any);
            }
            for index in (0..count).filter(|_| !span.is_empty()) {
                let tile = (number, first + index, &sights[index]);
                let (queries, grads) = (
                    &mut queries[index * q_len..][..q_len],
                    &mut grads[index * grad_len..][..grad_len],
                );
                tiling.transpose((call.q, call.options.scale), tile, queries, wide_keys);
                tiling.transpose((shared.grad_out, 1.0), tile, grads, wide_values);
                for (across, transposed) in across.iter_mut().zip([queries, grads]) {
                    if let Some(across) = across {
                        across.load::<S>(index, transposed);
                    }
                }
            }

            for start in (span.start()..span.end()).step_by(CHUNK) {
                let chunk = Interval::new(start, start + CHUNK).intersect(span);
                let rows = unit.rows.start + start..unit.rows.start + chunk.end();
                let k = shared.keys.widen(rows.start * head_dim..rows.end * head_dim, wide_keys);
                let k = Chunk::new::<S, ROWS>(simd, (k, head_dim), start, strips);
                let v =
                    shared.values.widen(rows.start * value_dim..rows.end * value_dim, wide_values);

                for group in (0..count).step_by(GROUP).map(|first| first..count.min(first + GROUP))
                {
                    let mut seen = [Interval::default(); GROUP];
                    for (seen, sight) in seen.iter_mut().zip(&sights[group.clone()]) {
                        *seen = sight.within(chunk);
                    }
                    let hull = seen.into_iter().fold(Interval::default(), Interval::hull);
                    if hull.is_empty() {
                        continue;
                    }
                    let rows = hull.start() - start..hull.end() - start;
                    for (place, index) in group.clone().enumerate() {
                        // The products across the group run over its hull, with zeros where a tile is blind.
                        let (sight, seen) = (&sights[index], seen[place]);
                        let offset = |row: usize| (place * CHUNK + row) * width;
                        if seen != hull {
                            weights[offset(rows.start)..offset(rows.end)].fill(0.0);
                            slopes[offset(rows.start)..offset(rows.end)].fill(0.0);
                        }
                        if seen.is_empty() {
                            continue;
                        }
                        let own = offset(seen.start() - start)..offset(seen.end() - start);
                        let (weights, slopes) = (&mut weights[own.clone()], &mut slopes[own]);
                        let state = &mut state[index * state_len..][..state_len];
                        let (statistics, of_queries) = state.split_at_mut(STATISTICS * width);
                        let spot = Spot::new(call, (number, unit), first + index, seen);

                        math::multiply::<S, ROWS>(
                            simd,
                            k.rows(seen),
                            &queries[index * q_len..][..q_len],
                            weights,
                        );
                        let v = &v[(seen.start() - start) * value_dim..];
                        math::multiply::<S, ROWS>(
                            simd,
                            v,
                            &grads[index * grad_len..][..grad_len],
                            slopes,
                        );
                        spot.adjust(simd, weights, softcap);
                        spot.drop_out(simd, slopes);
                        differentiate(simd, statistics, weights, slopes);
                        spot.drop_out(simd, weights);
                        sight.hide(simd, seen, weights, 0.0);
                        sight.hide(simd, seen, slopes, 0.0);
                        if let Some(sums) = shared.bias {
                            spot.add_to_bias(slopes, sums);
                        }
                        if call.options.softcap.is_some() {
                            slopes
                                .iter_mut()
                                .zip(&*softcap)
                                .for_each(|(slope, inner)| *slope *= inner);
                            sight.hide(simd, seen, slopes, 0.0);
                        }
                        if shared.wants_q {
                            let all = math::splat(simd, 1.0);
                            softmax::add_weighted::<S, ROWS>(
                                simd,
                                (sight, seen),
                                (&k, slopes),
                                all,
                                of_queries,
                            );
                        }
                    }
                    for (across, factors) in across.iter_mut().zip([&*slopes, &*weights]) {
                        if let Some(across) = across {
                            across.multiply::<S, ROWS>(simd, factors, group.clone(), rows.clone());
                        }
                    }
                }
                for across in across.iter_mut().flatten() {
                    across.flush::<S>(start - keys.start()..chunk.end() - keys.start());
                }
            }
            (shared.monitor)(tiling.pairs(first..first + count, unit.ranges, keys))?;
        }
        Ok(())
    }
}

/// Turns scores into weights, and the gradients of the weights into those of the scores.
#[inline(always)]
fn differentiate<S: Simd>(simd: S, statistics: &[f32], weights: &mut [f32], slopes: &mut [f32]) {
    let width = width::<S>();
    let (lse, delta) = (load(simd, statistics), load(simd, &statistics[width..]));
    for (weights, slopes) in weights.chunks_exact_mut(width).zip(slopes.chunks_exact_mut(width)) {
        let (mut weight, mut slope) = (load(simd, weights), load(simd, slopes));
        for i in 0..VECTORS {
            weight[i] = exp(simd, weight[i] - lse[i]);
            slope[i] = weight[i] * (slope[i] - delta[i]);
        }
        store::<S>(weight, weights);
        store::<S>(slope, slopes);
    }
}
