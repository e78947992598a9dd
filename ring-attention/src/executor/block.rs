//! Where the rows of a piece lie in memory, and the messages that carry them.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use comm_core::{Batch, CommError, Descriptor, Landing, Memory, Message};

use super::Executor;
use crate::{
    Result,
    interval::{IntervalSet, Local},
    kernel::{Block, Kernel, Rows, Unit},
    plan::{Parcel, Selection, Step},
};

/// Keys and values of a piece: for each unit in turn, the selected rows with their gaps closed.
pub(super) struct Held<'a, M> {
    arrays: [Rows<M>; 2],
    rows: &'a Selection,
}

impl<'a, M: Memory> Held<'a, M> {
    /// The block that a step's messages hold, unless there were none.
    pub(super) fn arrived(messages: Vec<Message>, rows: &'a Selection) -> Result<Option<Self>> {
        if messages.is_empty() {
            return Ok(None);
        }
        let array = |message: Message| Some(Rows { memory: message.into_memory()?, offset: 0 });
        let arrays: Option<Vec<_>> = messages.into_iter().map(array).collect();
        let arrays = arrays.and_then(|arrays| arrays.try_into().ok()).ok_or_else(|| {
            CommError::Serialization(
                "the transport did not fill the memory that it was given".into(),
            )
        })?;
        Ok(Some(Self { arrays, rows }))
    }
}

/// Memory for blocks, kept from step to step and from call to call.
pub(crate) struct Spares<M>(Vec<M>);

impl<M> Default for Spares<M> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<M: Memory> Spares<M> {
    pub(super) fn take(&mut self, kernel: &impl Kernel<Memory = M>, bytes: usize) -> Result<M> {
        self.0.sort_by_key(M::size);
        match self.0.iter().position(|spare| spare.size() >= bytes) {
            Some(smallest) => Ok(self.0.remove(smallest)),
            None => {
                // Replacing one that is too small keeps their number at what a step needs.
                self.0.pop();
                kernel.allocate(bytes)
            }
        }
    }

    pub(super) fn keep(&mut self, used: Held<M>) {
        self.0.extend(used.arrays.into_iter().filter_map(|rows| Arc::into_inner(rows.memory)));
    }
}

pub(super) struct Piece<'a> {
    executor: &'a Executor<'a>,
    units: Range<usize>,
    /// Columns of a key and of a value.
    columns: [usize; 2],
}

impl<'a> Piece<'a> {
    pub(super) fn new(executor: &'a Executor<'a>, units: Range<usize>) -> Self {
        Self { executor, units, columns: [executor.dims.head_dim, executor.dims.value_dim] }
    }

    fn variant(&self, unit: usize) -> usize {
        self.executor.plan.batch.variant(unit / self.executor.dims.kv_heads)
    }

    /// Each unit's variant of the mask and selected rows, and where those lie in a block.
    fn layout<'s>(
        &self,
        selection: &'s Selection,
    ) -> impl Iterator<Item = (usize, &'s IntervalSet<Local>, Range<usize>)> {
        self.units.clone().scan(0, |end, unit| {
            let (variant, start) = (self.variant(unit), *end);
            *end += selection.of(variant).len();
            Some((variant, selection.of(variant), start..*end))
        })
    }

    fn descriptors(&self, selection: &Selection, tag: u64) -> Result<Option<[Descriptor; 2]>> {
        let rows = self.layout(selection).last().map_or(0, |(.., rows)| rows.end);
        let element = self.executor.precision.element();
        let [keys, values] = self.columns.map(|columns| Descriptor::new(element, [rows, columns]));
        Ok(Some([keys?.tagged(tag), values?.tagged(tag)]).filter(|_| rows > 0))
    }

    /// This piece of the rank's own keys and values.
    pub(super) fn at_home<M>(&self, own: &[Rows<M>; 2]) -> Held<'a, M> {
        let Executor { dims, precision, plan, .. } = self.executor;
        let mut arrays = own.clone();
        for (array, columns) in arrays.iter_mut().zip(self.columns) {
            array.offset += self.units.start * dims.keys * columns * precision.element().size();
        }
        Held { arrays, rows: &plan.steps[0].block.rows }
    }

    /// Adds the receives of a parcel to `batch`, unless it has no rows in this piece.
    pub(super) fn receive<M: Memory>(
        &self,
        mut batch: Batch,
        parcel: &Parcel,
        tag: u64,
        mut allocate: impl FnMut(usize) -> Result<M>,
    ) -> Result<Batch> {
        for descriptor in self.descriptors(&parcel.rows, tag)?.into_iter().flatten() {
            let front = 0..descriptor.bytes();
            let landing = Landing::new(descriptor, allocate(front.end)?, [front])?;
            batch = batch.recv_into(parcel.peer, landing);
        }
        Ok(batch)
    }

    /// Adds the sends of a parcel to `batch`, straight from where its rows lie in `held`.
    pub(super) fn send<M: Memory>(
        &self,
        mut batch: Batch,
        held: &Held<M>,
        parcel: &Parcel,
        tag: u64,
    ) -> Result<Batch> {
        let descriptors = self.descriptors(&parcel.rows, tag)?.into_iter().flatten();
        for (descriptor, array) in descriptors.zip(&held.arrays) {
            let row_bytes = descriptor.shape()[1] * descriptor.element().size();
            let spans = self.layout(held.rows).flat_map(|(variant, present, rows)| {
                let byte = move |row: usize| array.offset + (rows.start + row) * row_bytes;
                let runs = parcel.rows.of(variant).iter().map(|run| present.pack(run));
                runs.map(move |run| byte(run.start())..byte(run.end()))
            });
            self.executor.counters.bytes_sent.fetch_add(descriptor.bytes() as u64, Relaxed);
            let message = Message::new(descriptor, array.memory.clone(), spans)?;
            batch = batch.send_unbuffered(parcel.peer, message);
        }
        Ok(batch)
    }

    /// Calls `work` with `held` as a kernel sees it.
    pub(super) fn with_block<M, T>(
        &self,
        held: &Held<M>,
        step: &Step,
        work: impl FnOnce(&Block<M>) -> T,
    ) -> T {
        let (first, last) = (self.variant(self.units.start), self.variant(self.units.end - 1));
        let plan = self.executor.plan;
        let ranges: Vec<_> =
            (first..=last).map(|variant| plan.block_ranges(step, variant)).collect();
        let units = self.layout(held.rows);
        let units = units.map(|(variant, _, rows)| Unit { rows, ranges: &ranges[variant - first] });
        work(&Block { keys: &held.arrays[0], values: &held.arrays[1], units: units.collect() })
    }
}
