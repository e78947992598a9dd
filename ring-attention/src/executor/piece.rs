//! Where the rows of a piece lie in memory, and the messages that carry them.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use comm_core::{Batch, Descriptor, ElementType, Message};

use super::{Executor, Spares};
use crate::{
    Result,
    interval::{Interval, Packed},
    kernel::{Block, Rows, Storage, Unit},
    plan::{Parcel, Selection, Step, Tour},
};

/// What one row of an array is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Format {
    pub(crate) element: ElementType,
    pub(crate) columns: usize,
}

impl Format {
    pub(crate) fn bytes(self, rows: usize) -> usize {
        rows * self.columns * self.element.size()
    }
}

/// An array of a piece: for each unit in turn, the selected rows with their gaps closed.
pub(super) struct Held<'a, M> {
    pub(super) array: Rows<M>,
    pub(super) format: Format,
    pub(super) rows: &'a Selection,
}

pub(super) struct Piece<'a> {
    executor: &'a Executor<'a>,
    units: Range<usize>,
    with_positions: bool,
}

impl<'a> Piece<'a> {
    pub(super) fn new(
        executor: &'a Executor<'a>,
        units: Range<usize>,
        with_positions: bool,
    ) -> Self {
        Self { executor, units, with_positions }
    }

    fn variant(&self, unit: usize) -> usize {
        self.executor.plan.batch.variant(unit / self.executor.dims.kv_heads)
    }

    /// Each unit's variant of the mask, and where its selected rows lie in an array.
    fn layout(&self, selection: &Selection) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.units.clone().scan(0, |end, unit| {
            let (variant, start) = (self.variant(unit), *end);
            *end += selection.of(variant).len();
            Some((variant, start..*end))
        })
    }

    pub(super) fn count(&self, selection: &Selection) -> usize {
        self.layout(selection).last().map_or(0, |(_, rows)| rows.end)
    }

    /// The bytes of the `wanted` rows, within an array of the `present` ones.
    pub(super) fn spans(
        &self,
        format: Format,
        present: &Selection,
        wanted: &Selection,
    ) -> impl Iterator<Item = Range<usize>> {
        self.layout(present).flat_map(move |(variant, rows)| {
            let runs = wanted.of(variant).iter().map(move |run| present.of(variant).pack(run));
            runs.map(move |run| {
                format.bytes(rows.start + run.start())..format.bytes(rows.start + run.end())
            })
        })
    }

    /// `None` if the parcel has no rows in this piece, and so no message.
    fn descriptor(
        &self,
        format: Format,
        parcel: &Parcel,
        turn: usize,
    ) -> Result<Option<Descriptor>> {
        let rows = self.count(&parcel.rows);
        let descriptor = Descriptor::new(format.element, [rows, format.columns])?;
        Ok((rows > 0).then(|| descriptor.tagged(turn as u64)))
    }

    /// This piece of the rank's own keys or values.
    pub(super) fn at_home<M>(&self, tour: &'a Tour, own: &Rows<M>, format: Format) -> Held<'a, M> {
        let Step { shard, block, .. } = tour.home();
        let offset = own.offset + format.bytes(self.units.start * shard.len());
        Held { array: Rows { memory: own.memory.clone(), offset }, format, rows: &block.rows }
    }

    pub(super) fn receive<M: Storage>(
        &self,
        batch: Batch,
        format: Format,
        parcel: &Parcel,
        turn: usize,
        spares: &mut Spares<M>,
    ) -> Result<Batch> {
        let Some(descriptor) = self.descriptor(format, parcel, turn)? else { return Ok(batch) };
        Ok(batch.recv_into(parcel.peer, spares.landing(descriptor)?))
    }

    /// Takes what [`receive`](Self::receive) asked for from the front of a batch's `messages`.
    pub(super) fn arrived<M: Storage>(
        &self,
        messages: &mut impl Iterator<Item = Message>,
        format: Format,
        parcel: &'a Parcel,
        spares: &mut Spares<M>,
    ) -> Result<Option<Held<'a, M>>> {
        if self.count(&parcel.rows) == 0 {
            return Ok(None);
        }
        let memory = spares.landed(messages)?;
        Ok(Some(Held { array: Rows { memory, offset: 0 }, format, rows: &parcel.rows }))
    }

    /// Sends a parcel straight from where its rows lie in `held`.
    pub(super) fn send<M: Storage>(
        &self,
        batch: Batch,
        held: &Held<M>,
        parcel: &Parcel,
        turn: usize,
        spares: &mut Spares<M>,
    ) -> Result<Batch> {
        let Some(descriptor) = self.descriptor(held.format, parcel, turn)? else {
            return Ok(batch);
        };
        self.executor.counters.bytes_sent.fetch_add(descriptor.bytes() as u64, Relaxed);
        let Rows { memory, offset } = held.array.clone();
        let spans = self.spans(held.format, held.rows, &parcel.rows);
        let spans = &mut spans.map(|span| offset + span.start..offset + span.end);
        Ok(batch.send_unbuffered(parcel.peer, spares.depot.message(descriptor, memory, spans)?))
    }

    /// Calls `work` with a step's keys and values as a kernel sees them, cut to `only` some rows.
    pub(super) fn with_block<M, T>(
        &self,
        [keys, values]: [&Held<M>; 2],
        step: &Step,
        (only, last): (Option<Interval<Packed>>, bool),
        work: impl FnOnce(&Block<M>) -> Result<T>,
    ) -> Result<T> {
        let (plan, first) = (self.executor.plan, self.variant(self.units.start));
        let describe = |variant| {
            let mut ranges = plan.block_ranges(step, variant)?;
            if let Some(only) = only {
                ranges.iter_mut().for_each(|range| *range = range.intersect(only));
            }
            let positions = self.with_positions.then(|| plan.block_positions(step, variant));
            Ok((ranges, positions.transpose()?.unwrap_or_default()))
        };
        let variants: Vec<_> =
            (first..=self.variant(self.units.end - 1)).map(describe).collect::<Result<_>>()?;
        let units = self.layout(keys.rows).map(|(variant, rows)| {
            let (ranges, positions) = &variants[variant - first];
            Unit { rows, ranges, positions }
        });
        work(&Block { keys: &keys.array, values: &values.array, units: units.collect(), last })
    }
}
