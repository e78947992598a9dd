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
};
use crate::{
    Result,
    interval::Interval,
    kernel::{Block, Goal, Kernel, Monitor, Needs, Outputs, Sums, Unit},
};

pub(crate) struct Forward<'a> {
    cpu: &'a mut Cpu,
    call: Call<'a>,
    piece: Range<usize>,
    /// Whether the results of the piece are written.
    done: bool,
    /// Whether the running state still has to be reset.
    fresh: bool,
    goal: Goal,
    outputs: Outputs<Bytes>,
}

impl<'a> Forward<'a> {
    pub(crate) fn new(cpu: &'a mut Cpu, call: Call<'a>, goal: Goal) -> Result<Self> {
        let outputs = floats::outputs(goal, &call.dims, call.precision)?;
        Ok(Self { cpu, call, piece: 0..0, done: false, fresh: true, goal, outputs })
    }

    pub(crate) fn into_outputs(self) -> Outputs<Bytes> {
        self.outputs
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

        let (goal, first_unit) = (self.goal, self.piece.start);
        let arrays = self.outputs.as_mut().zip(goal.outputs(call.precision, call.dims.value_dim));
        let mut targets = arrays.map(|(bytes, of)| Target::new(bytes, of, tiling, first_unit));

        // Narrower bands, where wide ones would be too few to share out evenly.
        let shares = if workers.threads() > 1 { 4 * workers.threads() } else { 1 };
        let per_band = (self.piece.len() * tiles / shares).clamp(1, blocking.band);
        let mut bands = Vec::new();
        for visit in visits {
            let mut outlets = last.then(|| targets.as_mut().map(Target::next_unit));
            for first in (0..tiles).step_by(per_band) {
                let tiles = first..tiles.min(first + per_band);
                let state = kept.as_mut().and_then(|all| all.split_off_mut(..tiles.len() * len));
                let outlets = outlets.as_mut().map(|outlets| {
                    outlets.as_mut().map(|outlet| outlet.split(tiling, tiles.clone()))
                });
                let keys = Interval::new(0, visit.unit.rows.len());
                let pairs = tiling.pairs(tiles.clone(), visit.unit.ranges, keys);
                if fresh || last || pairs > 0 {
                    bands.push((
                        pairs,
                        Band { visit, blocking, tiles, fresh, state, goal, outlets },
                    ));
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
        // The decode kernel adds a score's terms in another order than the backward pass does.
        let few = (1..=self.cpu.decode_tiles).contains(&call.tiling.tiles());
        if few && self.goal != Goal::Training {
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
