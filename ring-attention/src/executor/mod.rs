//! The one loop: post the transfers of the next step, compute this one, wait.
//!
//! The units (K/V heads of each batch entry) go through the ring a piece at a time, so a rank holds
//! its own shard, one small block in use and one in flight. All ranks go through the same pieces and
//! steps and post one batch for each, so the loop needs no buffering and suits a transport that runs
//! batches in order.

mod block;

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

pub(crate) use block::Spares;
use block::{Held, Piece};
use comm_core::{Batch, Communicator, Group};

use crate::{
    Dimensions, Result,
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

/// One call, on which all ranks have agreed.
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
        own: &[Rows<K::Memory>; 2],
        spares: &mut Spares<K::Memory>,
    ) -> Result<()> {
        let monitor = |pairs| {
            self.counters.pairs.fetch_add(pairs, Relaxed);
            Ok(self.group.check()?)
        };
        let steps = &self.plan.steps;
        for units in self.pieces() {
            let piece = Piece::new(self, units.clone());
            let home = piece.at_home(own);
            let mut received: Option<Held<K::Memory>> = None;
            kernel.begin(units)?;

            for (number, step) in steps.iter().enumerate() {
                let held = if number == 0 { Some(&home) } else { received.as_ref() };
                let next = steps.get(number + 1);
                let mut batch = Batch::new();
                if let Some(next) = next {
                    let tag = number as u64 + 1;
                    batch = piece
                        .receive(batch, &next.block, tag, |bytes| spares.take(kernel, bytes))?;
                    for (from, parcel) in [(held, &next.relay), (Some(&home), &next.supply)] {
                        if let (Some(from), Some(parcel)) = (from, parcel) {
                            batch = piece.send(batch, from, parcel, tag)?;
                        }
                    }
                }
                let request = self.group.post(batch);

                if let Some(held) = held {
                    piece.with_block(held, step, |block| kernel.update(block, &monitor))?;
                }

                let arrived = self.counters.waiting(|| request.wait())?;
                received.into_iter().for_each(|used| spares.keep(used));
                received = Held::arrived(arrived, &next.unwrap_or(step).block.rows)?;
            }
            kernel.finish()?;
        }
        Ok(())
    }

    /// Even ranges of units. They follow from global sizes alone, so all ranks get the same.
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let Dimensions { head_dim, value_dim, .. } = self.dims;
        let [queries, keys] = self.plan.lengths.map(|all| all.div_ceil(self.plan.steps.len()));
        let block = keys.saturating_mul((head_dim + value_dim) * self.precision.element().size());
        let state = queries.saturating_mul(self.dims.group()).saturating_mul(4 * value_dim);
        let units = self.dims.units();
        let count = units.div_ceil((self.piece_bytes / block.max(state).max(1)).max(1));
        let start = move |piece: usize| (piece as u64 * units as u64 / count as u64) as usize;
        (0..count).map(move |piece| start(piece)..start(piece + 1))
    }
}
