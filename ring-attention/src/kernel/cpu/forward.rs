//! The forward pass: its state, its schedule, and its results.

use std::{cmp::Reverse, ops::Range};

use burn::tensor::Bytes;

use super::{
    Call, Cpu,
    band::{self, Band, state_len},
    blocking::Blocking,
    call::Visit,
    decode,
    floats::{self, Floats},
    outlet::Target,
    softmax::STATISTICS,
};
use crate::{
    Dimensions, Result,
    interval::Interval,
    kernel::{Block, Kernel, Monitor, Needs, Precision, Sums, Unit},
};

pub(crate) struct Forward<'a> {
    cpu: &'a mut Cpu,
    call: Call<'a>,
    piece: Range<usize>,
    /// Whether the results of the piece are written.
    done: bool,
    /// Whether the running state still has to be reset.
    fresh: bool,
    out: Bytes,
    lse: Bytes,
    /// Whether `out` takes [partial results](crate::kernel::PARTIAL), and `lse` nothing.
    partial: bool,
}

impl<'a> Forward<'a> {
    pub(crate) fn new(cpu: &'a mut Cpu, call: Call<'a>) -> Result<Self> {
        let Dimensions { batch, heads, queries, value_dim, .. } = call.dims;
        let out = floats::zeros(&[batch, heads, queries, value_dim], call.precision)?;
        let lse = floats::zeros(&[batch, heads, queries], Precision::F32)?;
        Ok(Self { cpu, call, piece: 0..0, done: false, fresh: true, out, lse, partial: false })
    }

    /// A pass over only some of the keys, whose results are still to be merged.
    pub(crate) fn partial(cpu: &'a mut Cpu, call: Call<'a>) -> Result<Self> {
        let Dimensions { batch, heads, queries, value_dim, .. } = call.dims;
        let out = floats::zeros(&[batch, heads, queries, STATISTICS + value_dim], Precision::F32)?;
        let lse = floats::zeros(&[0], Precision::F32)?;
        Ok(Self { cpu, call, piece: 0..0, done: false, fresh: true, out, lse, partial: true })
    }

    /// The output and the log-sum-exp.
    pub(crate) fn into_results(self) -> [Bytes; 2] {
        [self.out, self.lse]
    }

    /// Takes every tile of the piece through its `visits`, and writes the results if they are the `last`.
    fn sweep<'v>(
        &mut self,
        visits: impl Iterator<Item = Visit<'v>>,
        last: bool,
        monitor: Monitor,
    ) -> Result<()> {
        let (call, Cpu { isa, workers, state, .. }) = (&self.call, &mut *self.cpu);
        let (tiling, tiles, len) = (&call.tiling, call.tiling.tiles(), state_len(call));
        let (fresh, blocking) = (std::mem::take(&mut self.fresh), Blocking::forward(call));
        let kept = (!(fresh && last)).then(|| state.get(self.piece.len() * tiles * len));
        let mut kept = kept.transpose()?;
        self.done = last;

        let (precision, columns) = match self.partial {
            true => (Precision::F32, STATISTICS + call.dims.value_dim),
            false => (call.precision, call.dims.value_dim),
        };
        let out = Target { bytes: &mut self.out, precision, columns };
        let lse = Target { bytes: &mut self.lse, precision: Precision::F32, columns: 1 };
        let [out, lse] = [out, lse].map(|target| target.units(tiling, self.piece.clone()));

        // Narrower bands, where wide ones would be too few to share out evenly.
        let shares = if workers.threads() > 1 { 4 * workers.threads() } else { 1 };
        let per_band = (self.piece.len() * tiles / shares).clamp(1, blocking.band);
        let mut bands = Vec::new();
        for (visit, (mut out, mut lse)) in visits.zip(out.zip(lse)) {
            for first in (0..tiles).step_by(per_band) {
                let tiles = first..tiles.min(first + per_band);
                let state = kept.as_mut().and_then(|all| all.split_off_mut(..tiles.len() * len));
                let outlets = last.then(|| {
                    let lse = (!self.partial).then(|| lse.split(tiling, tiles.clone()));
                    (out.split(tiling, tiles.clone()), lse)
                });
                let keys = Interval::new(0, visit.unit.rows.len());
                let pairs = tiling.pairs(tiles.clone(), visit.unit.ranges, keys);
                if fresh || last || pairs > 0 {
                    bands.push((pairs, Band { visit, blocking, tiles, fresh, state, outlets }));
                }
            }
        }
        if workers.threads() > 1 {
            bands.sort_by_key(|&(pairs, _)| Reverse(pairs));
        }
        let scratch = band::scratch_lens(call, blocking).iter().sum();
        workers.run(bands, scratch, |(pairs, band), scratch| {
            isa.run((band, scratch));
            monitor(pairs)
        })
    }
}

impl Kernel for Forward<'_> {
    type Storage = Bytes;

    fn needs(&self) -> Needs {
        Needs { positions: self.call.options.use_positions(), sums: [false; 2] }
    }

    fn begin(&mut self, units: Range<usize>) -> Result<()> {
        (self.piece, self.fresh, self.done) = (units, true, false);
        Ok(())
    }

    fn update(&mut self, block: &Block<Bytes>, _: Sums<Bytes>, monitor: Monitor) -> Result<()> {
        let call = self.call;
        let visits = Visit::all(&call, &self.piece, block)?;
        if (1..=self.cpu.decode_tiles).contains(&call.tiling.tiles()) {
            let piece = (self.piece.clone(), std::mem::take(&mut self.fresh));
            return decode::update(self.cpu, &call, piece, visits, monitor);
        }
        self.sweep(visits, block.last, monitor)
    }

    fn finish(&mut self, _: Sums<Bytes>) -> Result<()> {
        if self.done {
            return Ok(());
        }
        // The last block is one without keys.
        let (call, none) = (&{ self.call }, Floats::F32(&[]));
        let unit = &Unit { rows: 0..0, ranges: &[], positions: &[] };
        let visit = |number| Visit { call, number, unit, keys: none, values: none };
        self.sweep(self.piece.clone().map(visit), true, &|_| Ok(()))
    }
}
