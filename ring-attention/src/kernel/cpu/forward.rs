//! The forward pass: bands of tiles sweep over the keys, a chunk at a time.

use std::{cmp::Reverse, ops::Range};

use burn::tensor::Bytes;
use fearless_simd::Simd;

use super::{
    Call, Cpu,
    adjust::Spot,
    decode,
    floats::{self, Floats},
    isa::{Vectorised, width},
    math,
    softmax::{self, Chunk, STATISTICS},
    tile::Sight,
    workers::carve,
};
use crate::{
    Dimensions, Result,
    interval::{Interval, Packed},
    kernel::{Block, Kernel, Monitor, Needs, Precision, Sums, Unit},
};

/// The most tiles that share each chunk of keys while it is in the cache.
const BAND: usize = 16;
/// Keys per chunk. Chunks lie on a fixed grid, so a row's sums do not depend on the tiles' bands.
const CHUNK: usize = 192;

pub(crate) struct Forward<'a> {
    cpu: &'a mut Cpu,
    call: Call<'a>,
    piece: Range<usize>,
    /// Whether the running state still has to be reset.
    fresh: bool,
    out: Bytes,
    lse: Bytes,
    /// Whether `out` takes [partial results](crate::kernel::PARTIAL), and `lse` nothing.
    partial: bool,
}

/// Values in one tile's running state.
pub(super) fn state_len(call: &Call) -> usize {
    (STATISTICS + call.dims.value_dim) * call.tiling.width
}

/// The parts of a band's scratch memory: queries, scores, widened keys and values, and strips.
fn scratch_lens(call: &Call) -> [usize; 5] {
    let (Dimensions { head_dim, value_dim, .. }, width) = (call.dims, call.tiling.width);
    [BAND * head_dim * width, CHUNK * width, CHUNK * head_dim, CHUNK * value_dim, CHUNK * value_dim]
}

impl<'a> Forward<'a> {
    pub(crate) fn new(cpu: &'a mut Cpu, call: Call<'a>) -> Result<Self> {
        let Dimensions { batch, heads, queries, value_dim, .. } = call.dims;
        let out = floats::zeros(&[batch, heads, queries, value_dim], call.precision)?;
        let lse = floats::zeros(&[batch, heads, queries], Precision::F32)?;
        Ok(Self { cpu, call, piece: 0..0, fresh: true, out, lse, partial: false })
    }

    /// A pass over only some of the keys, whose results are still to be merged.
    pub(crate) fn partial(cpu: &'a mut Cpu, call: Call<'a>) -> Result<Self> {
        let Dimensions { batch, heads, queries, value_dim, .. } = call.dims;
        let out = floats::zeros(&[batch, heads, queries, STATISTICS + value_dim], Precision::F32)?;
        let lse = floats::zeros(&[0], Precision::F32)?;
        Ok(Self { cpu, call, piece: 0..0, fresh: true, out, lse, partial: true })
    }

    /// The output and the log-sum-exp.
    pub(crate) fn into_results(self) -> [Bytes; 2] {
        [self.out, self.lse]
    }
}

/// Makes `state` that of a tile of unit `number` before it has seen any key.
#[inline(always)]
pub(super) fn reset(call: &Call, number: usize, tile: usize, state: &mut [f32]) {
    let sinks = call.options.sinks.iter();
    let sinks = sinks.flat_map(|sinks| call.queries(number, tile).map(|[_, head, _]| sinks[head]));
    softmax::reset(state, call.tiling.width, sinks);
}

impl Kernel for Forward<'_> {
    type Storage = Bytes;

    fn needs(&self) -> Needs {
        Needs { positions: self.call.options.use_positions(), sums: [false; 2] }
    }

    fn begin(&mut self, units: Range<usize>) -> Result<()> {
        (self.piece, self.fresh) = (units, true);
        Ok(())
    }

    fn update(&mut self, block: &Block<Bytes>, _: Sums<Bytes>, monitor: Monitor) -> Result<()> {
        let (tiles, fresh) = (self.call.tiling.tiles(), std::mem::take(&mut self.fresh));
        if (1..=self.cpu.decode_tiles).contains(&tiles) {
            return decode::update(
                self.cpu,
                &self.call,
                (self.piece.clone(), fresh),
                block,
                monitor,
            );
        }
        let (call, Cpu { isa, workers, state, .. }) = (&self.call, &mut *self.cpu);
        let keys = Floats::new(block.keys, call.precision)?;
        let values = Floats::new(block.values, call.precision)?;
        let mut state = state.get(self.piece.len() * tiles * state_len(call))?;

        // Narrower bands, where wide ones would be too few to share out evenly.
        let per_band = (self.piece.len() * tiles / (4 * workers.threads())).clamp(1, BAND);
        let mut bands = Vec::new();
        for (number, unit) in self.piece.clone().zip(&block.units) {
            for first in (0..tiles).step_by(per_band) {
                let tiles = first..tiles.min(first + per_band);
                let (own, rest) = state.split_at_mut(tiles.len() * state_len(call));
                state = rest;
                let pairs = call.tiling.pairs(
                    tiles.clone(),
                    unit.ranges,
                    Interval::new(0, unit.rows.len()),
                );
                if fresh || pairs > 0 {
                    let band = Band { call, keys, values, number, unit, tiles, fresh, state: own };
                    bands.push((pairs, band));
                }
            }
        }
        if workers.threads() > 1 {
            bands.sort_by_key(|&(pairs, _)| Reverse(pairs));
        }
        workers.run(bands, scratch_lens(call).iter().sum(), |(pairs, band), scratch| {
            isa.run((band, scratch));
            monitor(pairs)
        })
    }

    fn finish(&mut self, _: Sums<Bytes>) -> Result<()> {
        let (call, Cpu { workers, state, .. }) = (&self.call, &mut *self.cpu);
        let (width, len) = (call.tiling.width, state_len(call));
        let state = &*state.get(self.piece.len() * call.tiling.tiles() * len)?;
        if self.partial {
            let out = (&mut *self.out, Precision::F32, STATISTICS + call.dims.value_dim);
            return call.write_rows(workers, &self.piece, out, |tile, lane, row| {
                let state = state[tile * len..].chunks_exact(width);
                row.iter_mut().zip(state).for_each(|(out, lanes)| *out = lanes[lane]);
            });
        }
        let out = (&mut *self.out, call.precision, call.dims.value_dim);
        call.write_rows(workers, &self.piece, out, |tile, lane, row| {
            let state = &state[tile * len..][..len];
            let sums = state.chunks_exact(width).skip(STATISTICS);
            row.iter_mut().zip(sums).for_each(|(out, sums)| *out = sums[lane]);
            let (total, _) = softmax::conclude(state, width, lane);
            row.iter_mut().for_each(|out| *out /= total);
        })?;
        call.write_rows(
            workers,
            &self.piece,
            (&mut self.lse, Precision::F32, 1),
            |tile, lane, row| {
                row[0] = softmax::conclude(&state[tile * len..], width, lane).1;
            },
        )
    }
}

/// Neighbouring tiles of one unit, to be brought up to date with one block.
struct Band<'a> {
    call: &'a Call<'a>,
    keys: Floats<'a>,
    values: Floats<'a>,
    /// The unit's number in the whole batch.
    number: usize,
    unit: &'a Unit<'a>,
    tiles: Range<usize>,
    fresh: bool,
    state: &'a mut [f32],
}

impl Vectorised for (Band<'_>, &mut [f32]) {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(self, simd: S) {
        let (Band { call, keys, values, number, unit, tiles, fresh, state }, scratch) = self;
        let (Dimensions { head_dim, value_dim, .. }, tiling) = (call.dims, &call.tiling);
        let (width, state_len) = (width::<S>(), state_len(call));
        let [queries, scores, wide_keys, wide_values, strips] = carve(scratch, scratch_lens(call));

        let mut sights = [Sight::blind(); BAND];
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
                tiling.transpose(
                    (call.q, call.options.scale),
                    (number, tile, sight),
                    queries,
                    wide_keys,
                );
            }
        }

        for first in (span.start() / CHUNK * CHUNK..span.end()).step_by(CHUNK) {
            let chunk = Interval::new(first, first + CHUNK).intersect(span);
            let rows = unit.rows.start + chunk.start()..unit.rows.start + chunk.end();
            let keys = keys.widen(rows.start * head_dim..rows.end * head_dim, wide_keys);
            let values = values.widen(rows.start * value_dim..rows.end * value_dim, wide_values);
            let values = Chunk::new::<S, ROWS>(simd, (values, value_dim), chunk.start(), strips);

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
                let spot = Spot::new(call, (number, unit), tile, seen);

                math::multiply::<S, ROWS>(simd, keys, queries, scores);
                spot.adjust(simd, scores, &mut []);
                sight.hide(simd, seen, scores, f32::NEG_INFINITY);
                let keep = softmax::weigh(simd, scores, statistics);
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
    }
}
