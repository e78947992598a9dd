//! The forward pass: bands of tiles sweep over the keys, a chunk at a time.

use std::{cmp::Reverse, ops::Range};

use burn::tensor::Bytes;
use fearless_simd::Simd;

use super::{
    Cpu,
    floats::{self, Floats},
    isa::Vectorised,
    math, softmax,
    softmax::STATISTICS,
    tile::{Sight, Tiling},
    workers::carve,
};
use crate::{
    Dimensions, Result,
    error::zeroed,
    interval::{Interval, Packed},
    kernel::{Block, Kernel, Monitor, Precision, Rows, Unit},
};

/// The most tiles that share each chunk of keys while it is in the cache.
const BAND: usize = 16;
/// Keys per chunk. Chunks lie on a fixed grid, so a row's sums do not depend on the tiles' bands.
const CHUNK: usize = 192;
/// Rows of output per task.
const OUTPUT_ROWS: usize = 256;

pub(crate) struct Forward<'a> {
    cpu: &'a mut Cpu,
    call: Call<'a>,
    piece: Range<usize>,
    /// Whether the running state still has to be reset.
    fresh: bool,
    out: Bytes,
    lse: Vec<f32>,
}

#[derive(Clone, Copy)]
struct Call<'a> {
    dims: Dimensions,
    precision: Precision,
    tiling: Tiling,
    q: Floats<'a>,
    scale: f32,
}

impl Call<'_> {
    /// Values in one tile's running state.
    fn state_len(&self) -> usize {
        (STATISTICS + self.dims.value_dim) * self.tiling.width
    }

    /// The parts of a band's scratch memory: queries, scores, and widened keys and values.
    fn scratch(&self) -> [usize; 5] {
        let (Dimensions { head_dim, value_dim, .. }, width) = (self.dims, self.tiling.width);
        [
            BAND * head_dim * width,
            CHUNK * width,
            CHUNK * head_dim,
            CHUNK * value_dim,
            CHUNK * value_dim,
        ]
    }
}

impl<'a> Forward<'a> {
    pub(crate) fn new(
        cpu: &'a mut Cpu,
        dims: Dimensions,
        precision: Precision,
        q: &'a Rows<Bytes>,
        scale: f32,
    ) -> Result<Self> {
        let Dimensions { batch, heads, queries, value_dim, .. } = dims;
        let tiling = Tiling::new(&dims, cpu.isa.width());
        Ok(Self {
            cpu,
            call: Call { dims, precision, tiling, q: Floats::new(q, precision)?, scale },
            piece: 0..0,
            fresh: true,
            out: floats::zeros(&[batch, heads, queries, value_dim], precision)?,
            lse: zeroed(&[batch, heads, queries])?,
        })
    }

    /// The output and the log-sum-exp.
    pub(crate) fn into_results(self) -> (Bytes, Vec<f32>) {
        (self.out, self.lse)
    }
}

impl Kernel for Forward<'_> {
    type Memory = Bytes;

    fn allocate(&self, bytes: usize) -> Result<Bytes> {
        super::allocate(bytes)
    }

    fn begin(&mut self, units: Range<usize>) -> Result<()> {
        (self.piece, self.fresh) = (units, true);
        Ok(())
    }

    fn update(&mut self, block: &Block<Bytes>, monitor: Monitor) -> Result<()> {
        let (call, Cpu { isa, workers, state }) = (&self.call, &mut *self.cpu);
        let (tiles, fresh) = (call.tiling.tiles(), std::mem::take(&mut self.fresh));
        let keys = Floats::new(block.keys, call.precision)?;
        let values = Floats::new(block.values, call.precision)?;
        let mut state = state.get(self.piece.len() * tiles * call.state_len())?;

        // Narrower bands, where wide ones would be too few to share out evenly.
        let per_band = (self.piece.len() * tiles / (4 * workers.threads())).clamp(1, BAND);
        let mut bands = Vec::new();
        for (number, unit) in self.piece.clone().zip(&block.units) {
            for first in (0..tiles).step_by(per_band) {
                let tiles = first..tiles.min(first + per_band);
                let (own, rest) = state.split_at_mut(tiles.len() * call.state_len());
                state = rest;
                let lanes = call.tiling.lanes(tiles.clone());
                let pairs: u64 = lanes.map(|(_, row)| unit.ranges[row].len() as u64).sum();
                if fresh || pairs > 0 {
                    let band = Band { call, keys, values, number, unit, tiles, fresh, state: own };
                    bands.push((pairs, band));
                }
            }
        }
        if workers.threads() > 1 {
            bands.sort_by_key(|&(pairs, _)| Reverse(pairs));
        }
        workers.run(bands, call.scratch().iter().sum(), |(pairs, band), scratch| {
            isa.run((band, scratch));
            monitor(pairs)
        })
    }

    fn finish(&mut self) -> Result<()> {
        let (call, Cpu { workers, state, .. }) = (&self.call, &mut *self.cpu);
        let Call { tiling, precision, dims: Dimensions { value_dim, .. }, .. } = *call;
        if tiling.rows == 0 {
            return Ok(());
        }
        let state = &*state.get(self.piece.len() * tiling.tiles() * call.state_len())?;
        let row_bytes = value_dim * precision.element().size();
        let first_head = self.piece.start * tiling.group;
        let heads = (self.out.chunks_mut(tiling.rows * row_bytes))
            .zip(self.lse.chunks_mut(tiling.rows))
            .skip(first_head)
            .take(self.piece.len() * tiling.group);
        let tasks = heads.enumerate().flat_map(|(head, (out, lse))| {
            let parts = out.chunks_mut(OUTPUT_ROWS * row_bytes).zip(lse.chunks_mut(OUTPUT_ROWS));
            parts.enumerate().map(move |(part, rows)| (head, part * OUTPUT_ROWS, rows))
        });
        workers.run(tasks.collect(), value_dim, |(head, first, (out, lse)), row| {
            for ((index, out), lse) in (first..).zip(out.chunks_mut(row_bytes)).zip(lse) {
                let (tile, lane) = tiling.locate(head % tiling.group, index);
                let tile = head / tiling.group * tiling.tiles() + tile;
                *lse =
                    softmax::conclude(&state[tile * call.state_len()..], tiling.width, lane, row);
                floats::narrow(row, precision, out);
            }
            Ok(())
        })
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
        let (width, state_len) = (super::isa::width::<S>(), call.state_len());
        let [queries, scores, wide_keys, wide_values, strips] = carve(scratch, call.scratch());
        if fresh {
            state.chunks_exact_mut(state_len).for_each(|state| softmax::reset(state, width));
        }

        let mut sights = [Sight::blind(); BAND];
        let mut span = Interval::<Packed>::default();
        for ((tile, sight), queries) in
            tiles.zip(&mut sights).zip(queries.chunks_mut(head_dim * width))
        {
            *sight = Sight::new(tiling, tile, unit.ranges);
            span = span.hull(sight.any);
            if !sight.any.is_empty() {
                tiling.transpose((call.q, call.scale), (number, tile), queries, wide_keys);
            }
        }

        for first in (span.start() / CHUNK * CHUNK..span.end()).step_by(CHUNK) {
            let chunk = Interval::new(first, first + CHUNK).intersect(span);
            let rows = unit.rows.start + chunk.start()..unit.rows.start + chunk.end();
            let keys = keys.widen(rows.start * head_dim..rows.end * head_dim, wide_keys);
            let values = values.widen(rows.start * value_dim..rows.end * value_dim, wide_values);
            let strips = math::Strips::new::<S, ROWS>(simd, values, value_dim, strips);
            let values =
                softmax::Chunk { first: chunk.start(), columns: value_dim, values, strips };

            let tiles = sights.iter().zip(queries.chunks(head_dim * width));
            for ((sight, queries), state) in tiles.zip(state.chunks_exact_mut(state_len)) {
                let seen = sight.within(chunk);
                if seen.is_empty() {
                    continue;
                }
                let (from, to) = (seen.start() - chunk.start(), seen.end() - chunk.start());
                let keys = &keys[from * head_dim..to * head_dim];
                let scores = &mut scores[..seen.len() * width];
                let (statistics, sums) = state.split_at_mut(STATISTICS * width);

                math::multiply::<S, ROWS>(simd, keys, queries, scores);
                sight.hide(simd, seen, scores, f32::NEG_INFINITY);
                let keep = softmax::weigh(simd, scores, statistics);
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
