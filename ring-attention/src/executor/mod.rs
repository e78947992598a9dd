//! The one loop: post the transfers of the next step, compute this one, wait.
//!
//! The units (K/V heads of each batch entry) go through the ring a piece at a time, so a rank holds
//! its own shard, one small block in use and one in flight. All ranks go through the same pieces and
//! steps and post one batch for each, so the loop needs no buffering and suits a transport that runs
//! batches in order.

mod piece;
mod spares;
mod tally;

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use comm_core::{Batch, Communicator, Group};
use piece::{Format, Held, Piece};
pub(crate) use spares::Spares;
use tally::Tally;

use crate::{
    Dimensions, Result,
    interval::Interval,
    kernel::{Kernel, Precision, Rows},
    plan::Plan,
};

/// The size that a piece's block, and its running state, stay under, unless one unit is larger.
pub(crate) const PIECE_BYTES: usize = 16 << 20;

/// Running totals, which other threads may read during a call.
#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub(crate) pairs: AtomicU64,
    pub(crate) bytes_sent: AtomicU64,
    pub(crate) wait_nanos: AtomicU64,
}

impl Counters {
    /// Runs `wait`, and counts its time as spent waiting for peers.
    pub(crate) fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = wait();
        self.wait_nanos.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        outcome
    }
}

/// One pass, on which all ranks have agreed.
pub(crate) struct Executor<'a> {
    pub(crate) group: &'a Group,
    pub(crate) plan: &'a Plan,
    /// With this rank's own numbers of tokens.
    pub(crate) dims: Dimensions,
    pub(crate) precision: Precision,
    pub(crate) piece_bytes: usize,
    pub(crate) counters: &'a Counters,
}

impl Executor<'_> {
    /// Takes `kernel` through every block that this rank's queries see. `own` is the rank's keys and
    /// values.
    pub(crate) fn run<K: Kernel>(
        &self,
        kernel: &mut K,
        own: &[Rows<K::Storage>; 2],
        spares: &mut Spares<K::Storage>,
    ) -> Result<()> {
        self.pieces().try_for_each(|units| self.run_piece(units, kernel, own, spares))
    }

    fn run_piece<K: Kernel>(
        &self,
        units: Range<usize>,
        kernel: &mut K,
        own: &[Rows<K::Storage>; 2],
        spares: &mut Spares<K::Storage>,
    ) -> Result<()> {
        let monitor = |pairs| {
            self.counters.pairs.fetch_add(pairs, Relaxed);
            Ok(self.group.check()?)
        };
        let (steps, needs) = (&self.plan.steps, kernel.needs());
        let piece = Piece::new(self, units.clone(), needs.positions);
        let element = self.precision.element();
        let formats =
            [self.dims.head_dim, self.dims.value_dim].map(|columns| Format { element, columns });
        let home = [0, 1].map(|array| piece.at_home(&own[array], formats[array]));
        let mut tally = |array: usize| {
            needs.sums[array]
                .then(|| Tally::new(&piece, formats[array].columns, spares))
                .transpose()
        };
        let mut tallies = [tally(0)?, tally(1)?];
        let mut received: Vec<Held<K::Storage>> = Vec::new();
        kernel.begin(units)?;

        // Gradients leave one turn after their step. So that the last of them also travel during
        // compute, half of the rank's own keys wait for a turn at the end.
        let extra = steps.len() > 1 && needs.sums.contains(&true);
        let split = if extra { self.dims.keys / 2 } else { self.dims.keys };
        for turn in 0..steps.len() + usize::from(extra) {
            let (step, held, keys) = match steps.get(turn) {
                Some(step) if turn > 0 => (step, &received[..], None),
                Some(step) => (step, &home[..], Some(Interval::new(0, split))),
                None => (&steps[0], &home[..], Some(Interval::new(split, self.dims.keys))),
            };
            let next = steps.get(turn + 1);

            let mut batch = Batch::new().about("rows of keys, values or their gradients");
            if let Some(next) = next {
                for format in formats {
                    batch = piece.receive(batch, format, &next.block, turn, spares)?;
                }
                for (arrays, parcel) in [(held, &next.relay), (&home[..], &next.supply)] {
                    for (array, parcel) in arrays.iter().zip(parcel.iter().cycle()) {
                        batch = piece.send(batch, array, parcel, turn)?;
                    }
                }
            }
            for tally in tallies.iter_mut().flatten() {
                batch = tally.begin_turn(batch, turn, spares)?;
            }
            let request = self.group.post(batch);

            if let [k, v] = held {
                let sums = tallies.each_mut().map(|tally| tally.as_mut().map(Tally::sums));
                piece
                    .with_block([k, v], step, keys, |block| kernel.update(block, sums, &monitor))?;
            }

            let mut arrived = self.counters.waiting(|| request.wait())?.into_iter();
            received.drain(..).for_each(|used| spares.keep(used));
            for (format, next) in formats.into_iter().zip(next.iter().cycle()) {
                received.extend(piece.arrived(&mut arrived, format, &next.block)?);
            }
            for tally in tallies.iter_mut().flatten() {
                tally.end_turn(&mut arrived, turn, spares)?;
            }
        }
        kernel.finish(tallies.each_mut().map(|tally| tally.as_mut().map(Tally::sums)))?;
        tallies.into_iter().flatten().for_each(|tally| tally.recycle(spares));
        Ok(())
    }

    /// Even ranges of units. They follow from global sizes alone, so all ranks get the same.
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let Dimensions { head_dim, value_dim, .. } = self.dims;
        let [queries, keys] = self.plan.lengths.map(|all| all.div_ceil(self.plan.steps.len()));
        let block = keys.saturating_mul((head_dim + value_dim) * self.precision.element().size());
        let state =
            queries.saturating_mul(self.dims.group()).saturating_mul(4 * head_dim.max(value_dim));
        let units = self.dims.units();
        let count = units.div_ceil((self.piece_bytes / block.max(state).max(1)).max(1));
        let start = move |piece: usize| (piece as u64 * units as u64 / count as u64) as usize;
        (0..count).map(move |piece| start(piece)..start(piece + 1))
    }
}
