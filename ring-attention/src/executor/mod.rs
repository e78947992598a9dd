//! The one loop: post the transfers of the next turn, compute this one, wait.
//!
//! The units (K/V heads of each batch entry) go through the ring a piece at a time, so a rank holds
//! its own shard, one small block in use and one in flight. All ranks go through the same pieces and
//! turns and post one batch for each, so the loop needs no buffering and suits a transport that runs
//! batches in order.

mod link;
mod piece;
mod pool;
mod spares;
mod tally;

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use comm_core::{Batch, Communicator, Group};
pub(crate) use link::{Link, Spans};
pub(crate) use piece::Format;
use piece::{Held, Piece};
pub(crate) use pool::{Pool, Stack, Trade};
pub(crate) use spares::{Depot, Spares};
use tally::Tally;

use crate::{
    Dimensions, Result,
    interval::Interval,
    kernel::{Kernel, Precision, Rows},
    plan::{Plan, Step, Tour},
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
    /// Of the heads and queries that this rank computes.
    pub(crate) dims: Dimensions,
    pub(crate) precision: Precision,
    pub(crate) piece_bytes: usize,
    pub(crate) counters: &'a Counters,
}

/// A step, with its keys and values if it has any in this piece.
type Visit<'a, M> = (&'a Step, Vec<Held<'a, M>>);

impl Executor<'_> {
    /// Takes `kernel` through every block that this rank's queries see. `own` is the rank's keys and
    /// values, for each of the plan's tours. A kernel that needs sums takes only one tour.
    pub(crate) fn run<K: Kernel + ?Sized>(
        &self,
        kernel: &mut K,
        own: &[[Rows<K::Storage>; 2]],
        spares: &mut Spares<K::Storage>,
    ) -> Result<()> {
        let units = self.dims.units();
        let count = pieces(&self.dims, self.precision, self.plan.bulk, self.piece_bytes);
        let start = |piece: usize| (piece as u64 * units as u64 / count as u64) as usize;
        for units in (0..count).map(|piece| start(piece)..start(piece + 1)) {
            let piece = Piece::new(self, units.clone(), kernel.needs().positions);
            kernel.begin(units)?;
            let mut tallies = [None, None];
            for (number, (tour, own)) in (1..).zip(self.plan.tours.iter().zip(own)) {
                let last = number == self.plan.tours.len();
                tallies = self.run_tour((&piece, tour, last), kernel, own, spares)?;
            }
            kernel.finish(tallies.each_mut().map(|tally| tally.as_mut().map(Tally::home)))?;
            tallies.into_iter().flatten().for_each(|tally| tally.recycle(spares));
        }
        Ok(())
    }

    fn run_tour<'a, K: Kernel + ?Sized>(
        &self,
        (piece, tour, last_tour): (&'a Piece<'a>, &'a Tour, bool),
        kernel: &mut K,
        own: &[Rows<K::Storage>; 2],
        spares: &mut Spares<K::Storage>,
    ) -> Result<[Option<Tally<'a, K::Storage>>; 2]> {
        let monitor = |pairs| {
            self.counters.pairs.fetch_add(pairs, Relaxed);
            self.group.report_progress();
            Ok(self.group.check()?)
        };
        let (needs, element) = (kernel.needs(), self.precision.element());
        let formats =
            [self.dims.head_dim, self.dims.value_dim].map(|columns| Format { element, columns });
        let arrays = own.iter().zip(formats).map(|(own, format)| piece.at_home(tour, own, format));
        let home: [Visit<K::Storage>; 1] = [(tour.home(), arrays.collect())];
        let mut tally = |array: usize| {
            let new = || Tally::new(piece, tour, formats[array].columns, spares);
            needs.sums[array].then(new).transpose()
        };
        let mut tallies = [tally(0)?, tally(1)?];
        let mut received: Vec<Visit<K::Storage>> = Vec::new();
        let queues = spares.depot.queues();

        // Gradients leave one turn after their step. So that the last of them also travel during
        // compute, half of the work on the rank's own keys waits for a turn at the end.
        let (turns, keys) = (tour.turns(), tour.home().shard.len());
        let extra = turns > 1 && needs.sums.contains(&true);
        let split = if extra { self.plan.middle(tour.home()) } else { keys };
        let end = turns + usize::from(extra);
        for turn in 0..end {
            let (visits, only) = match turn {
                0 => (&home[..], Some(Interval::new(0, split))),
                _ if turn < turns => (&received[..], None),
                _ => (&home[..], Some(Interval::new(split, keys))),
            };

            let mut batch = Batch::new().about("rows of keys, values or their gradients");
            for next in tour.borrowed(turn + 1) {
                for format in formats {
                    batch = piece.receive(batch, format, &next.block, turn, spares)?;
                }
                for ((_, arrays), parcel) in [(&visits[0], &next.relay), (&home[0], &next.supply)] {
                    for (array, parcel) in arrays.iter().zip(parcel.iter().cycle()) {
                        batch = piece.send(batch, array, parcel, turn, spares)?;
                    }
                }
            }
            for tally in tallies.iter_mut().flatten() {
                batch = tally.begin_turn(batch, turn, spares)?;
            }
            let mut post = |batch| -> Result<_> {
                spares.depot.settle(self.group)?;
                Ok(self.group.post(batch))
            };
            let posted = if queues { Err(batch) } else { Ok(post(batch)?) };

            for (index, (step, arrays)) in visits.iter().enumerate() {
                let [k, v] = &arrays[..] else { continue };
                let sums = tallies.each_mut().map(|tally| Some(tally.as_mut()?.sums(index)));
                let last = last_tour && turn + 1 == end && index + 1 == visits.len();
                piece.with_block([k, v], step, (only, last), |block| {
                    kernel.update(block, sums, &monitor)
                })?;
            }

            let request = posted.or_else(post)?;
            let mut arrived = self.counters.waiting(|| request.wait())?.into_iter();
            received.drain(..).flat_map(|(_, arrays)| arrays).for_each(|used| spares.keep(used));
            for next in tour.borrowed(turn + 1) {
                let arrays =
                    formats.map(|format| piece.arrived(&mut arrived, format, &next.block, spares));
                let arrays = arrays.into_iter().filter_map(Result::transpose);
                received.push((next, arrays.collect::<Result<_>>()?));
            }
            for tally in tallies.iter_mut().flatten() {
                tally.end_turn(&mut arrived, turn, spares)?;
            }
        }
        Ok(tallies)
    }
}

/// Into how many pieces the units fall. `bulk` is a [plan's](Plan::bulk), so all ranks get the same.
pub(crate) fn pieces(
    dims: &Dimensions,
    precision: Precision,
    [queries, keys]: [usize; 2],
    piece_bytes: usize,
) -> usize {
    let Dimensions { head_dim, value_dim, .. } = *dims;
    let block = keys.saturating_mul((head_dim + value_dim) * precision.element().size());
    let state = queries.saturating_mul(dims.group()).saturating_mul(4 * head_dim.max(value_dim));
    dims.units().div_ceil((piece_bytes / block.max(state).max(1)).max(1))
}
