//! One append: each layer's call stores its new keys and values, then attends to all that are kept.

use std::{
    any::Any,
    collections::BTreeMap,
    fmt,
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use burn::tensor::Device;
use comm_core::Communicator;

use super::pages::{Paging, Shelf, Shelves};
use crate::{
    Error, Result,
    call::Call,
    error::require,
    executor::{Depot, Format, Link, Spans, Spares, Stack},
    kernel::{Rows, Storage},
    layout::Deal,
    processor::Processor,
};

/// What a cache and the attention of its latest step have in common.
#[derive(Default)]
pub(super) struct Store {
    /// The keys and the values of each layer that has had a call.
    pub(super) layers: Vec<(Device, Box<dyn Shelves>)>,
    /// Counts appends and truncations.
    pub(super) version: u64,
    /// The layers that have yet to store the latest append.
    pub(super) pending: Range<usize>,
}

pub(super) fn lock(store: &Mutex<Store>) -> MutexGuard<'_, Store> {
    store.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Step {
    pub(super) store: Arc<Mutex<Store>>,
    pub(super) version: u64,
    pub(super) paging: Paging,
    /// The rows of each page that the step needs.
    pub(super) pages: Vec<Range<usize>>,
    /// Of the columns of the step's tensors.
    pub(super) deal: Deal,
    /// For each entry, the positions that it gains.
    pub(crate) added: Vec<Range<usize>>,
    /// The length of the longest entry before the step. Its tokens are dealt to the ranks that keep them.
    pub(crate) origin: usize,
    pub(crate) asked: Asked,
}

/// Which positions the user has asked a step for.
#[derive(Default)]
pub(crate) struct Asked {
    /// One list for the whole batch.
    pub(crate) shared: AtomicBool,
    pub(crate) by_entry: AtomicBool,
}

/// A call, as that of one of a cache's layers.
pub(crate) struct Layer<'a> {
    step: &'a Step,
    number: usize,
}

impl fmt::Display for Layer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {} of a cache", self.number)
    }
}

fn stacks(call: &Call<impl Processor>) -> [Stack; 2] {
    let (dims, element) = (call.dims, call.precision.element());
    [dims.head_dim, dims.value_dim].map(|columns| Stack {
        entries: dims.batch,
        heads: dims.kv_heads,
        format: Format { element, columns },
    })
}

impl Step {
    /// The layer whose turn it is, if `call` suits it.
    pub(crate) fn layer(&self, call: &Call<impl Processor>, device: &Device) -> Result<Layer<'_>> {
        let store = lock(&self.store);
        require!(
            store.version == self.version,
            "the cache has changed since this step was made: use the attention of its latest append"
        );
        let number = store.pending.start;
        require!(
            !store.pending.is_empty(),
            "all {number} layers of the cache have had their call in this step: append again first"
        );
        // `positions` has no way to fail, so the call that would use them does.
        if self.asked.shared.load(Relaxed) && !self.asked.by_entry.load(Relaxed) {
            for (entry, added) in self.added.iter().enumerate() {
                require!(
                    added.is_empty() || added.start == self.origin,
                    "positions() counts on from {}, but the new tokens of entry {entry} start at {}: \
                     take each entry's positions from positions_in(entry)",
                    self.origin,
                    added.start
                );
            }
        }
        let (given, batch) = (call.dims.batch, self.added.len());
        require!(given == batch, "q has a batch of {given}, but the cache has one of {batch}");
        let Some((home, shelves)) = store.layers.get(number) else {
            return Ok(Layer { step: self, number });
        };
        require!(
            device == home,
            "q is on {device:?}, but layer {number} of the cache is on {home:?}"
        );
        for ((name, given), kept) in ["k", "v"].into_iter().zip(stacks(call)).zip(shelves.stacks())
        {
            let words = |Stack { heads, format, .. }| {
                format!("{heads} heads of {} in {}", format.columns, format.element)
            };
            require!(
                given == kept,
                "{name} has {}, but layer {number} of the cache has {}",
                words(given),
                words(kept)
            );
        }
        Ok(Layer { step: self, number })
    }

    /// Stores this rank's new rows. An entry that is shorter than the longest has its tokens dealt to
    /// other ranks than those that keep them, by some shift round the ring, so its rows travel first.
    fn store<M: Storage>(
        &self,
        shelf: &mut Shelf<M>,
        new: &Rows<M>,
        (link, spares): (Link, &mut Spares<M>),
    ) -> Result<()> {
        let (rank, ranks) = (link.group.rank(), self.deal.ranks);
        let mut by_shift = BTreeMap::<usize, Vec<usize>>::new();
        for (entry, added) in self.added.iter().enumerate().filter(|(_, added)| !added.is_empty()) {
            by_shift.entry((self.origin - added.start) % ranks).or_default().push(entry);
        }
        let one = Stack { entries: 1, ..shelf.stack };
        let length = |holder: usize| self.deal.shard(holder % ranks).len();
        let given = |entry: usize| new.offset + entry * one.bytes(length(rank));
        let mut write = |entry: usize, source: (&M, &dyn Depot<M>), place| {
            let Range { start, end } = self.added[entry];
            let rows = [start, end].map(|position| position.saturating_sub(rank).div_ceil(ranks));
            shelf.write((entry, rows[0]..rows[1]), source, place)
        };

        for entry in by_shift.remove(&0).unwrap_or_default() {
            write(entry, (&new.memory, &*spares.depot), (given(entry), length(rank)))?;
        }
        let shifts: Vec<_> = by_shift.into_iter().collect();
        let sends = shifts.iter().map(|(shift, entries)| {
            let spans: Spans =
                entries.iter().map(|&entry| given(entry)..given(entry + 1)).collect();
            ((rank + ranks - shift) % ranks, spans)
        });
        let receives = shifts.iter().map(|(shift, entries)| {
            ((rank + shift) % ranks, entries.len() * one.bytes(length(rank + shift)))
        });
        link.swap(
            (&new.memory, one.format.element),
            sends,
            receives,
            spares,
            |number, arrived, depot| {
                let (shift, entries) = &shifts[number];
                let length = length(rank + shift);
                let mut places = entries.iter().enumerate();
                places.try_for_each(|(at, &entry)| {
                    write(entry, (arrived, depot), (at * one.bytes(length), length))
                })
            },
        )
    }
}

impl Layer<'_> {
    /// Stores the keys and values of `call`, and gives it the layer's pages in their place.
    pub(crate) fn append<P: Processor>(
        self,
        (call, device): (&mut Call<P>, &Device),
        link: Link,
        spares: &mut Spares<P::Storage>,
    ) -> Result<()> {
        let (step, mut store) = (self.step, lock(&self.step.store));
        if store.layers.len() == self.number {
            let shelves = stacks(call).map(|stack| Shelf::<P::Storage>::new(stack, step.paging));
            store.layers.push((device.clone(), Box::new(shelves)));
        }
        store.pending.start += 1;
        let shelves: &mut dyn Any = &mut *store.layers[self.number].1;
        let elsewhere = || Error::InvalidInput(format!("{self} is on another device"));
        let shelves: &mut [Shelf<P::Storage>; 2] = shelves.downcast_mut().ok_or_else(elsewhere)?;
        for (shelf, new) in shelves.iter_mut().zip(&call.keys_and_values[0]) {
            step.store(shelf, new, (link, spares))?;
        }
        let ([keys, values], depot) = (shelves, &*spares.depot);
        let pages =
            step.pages.iter().map(|rows| Ok([keys.page(rows, depot)?, values.page(rows, depot)?]));
        call.keys_and_values = pages.collect::<Result<_>>()?;
        Ok(())
    }
}
