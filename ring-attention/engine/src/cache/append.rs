//! One append: each layer's call stores its new keys and values, then attends to all that are kept.

use std::{
    any::Any,
    borrow::Borrow,
    collections::BTreeMap,
    fmt,
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use comm_core::Communicator;

use super::pages::{AnyLayer, LayerPages, PagedArray, Paging};
use crate::{
    device::{Device, Geometry, Strided, View},
    error::{Error, Result, require},
    exec::{Incoming, Link, Outgoing},
    plan::Partition,
    spec::Kv,
};

/// What a cache and the attention of its latest step have in common.
#[derive(Default)]
pub(super) struct Store {
    /// The keys and the values of each layer that has had a call.
    pub(super) layers: Vec<Box<dyn AnyLayer>>,
    /// Counts appends and truncations.
    pub(super) version: u64,
    /// The layers that have yet to store the latest append.
    pub(super) pending: Range<usize>,
}

pub(super) fn lock(store: &Mutex<Store>) -> MutexGuard<'_, Store> {
    store.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The tokens that one append has added, for which each layer then has a call.
pub(crate) struct Append {
    pub(super) store: Arc<Mutex<Store>>,
    pub(super) version: u64,
    pub(super) paging: Paging,
    /// The rows of each page that the step needs.
    pub(super) pages: Vec<Range<usize>>,
    /// Of the columns of the step's tensors.
    pub(super) partition: Partition,
    /// For each entry, the positions that it gains.
    pub(crate) added: Vec<Range<usize>>,
    /// The length of the longest entry before the step. Its tokens are given to the ranks that keep them.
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
pub(crate) struct CacheLayer<'a> {
    append: &'a Append,
    number: usize,
}

impl fmt::Display for CacheLayer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {} of a cache", self.number)
    }
}

impl Append {
    /// The layer whose turn it is, if `new` keys and values on this device suit it.
    pub(crate) fn next_layer<D: Device>(
        &self,
        device: &D,
        new: Kv<Geometry>,
    ) -> Result<CacheLayer<'_>> {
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
        let (given, batch) = (new.k.shape[0], self.added.len());
        require!(given == batch, "q has a batch of {given}, but the cache has one of {batch}");
        let Some(layer) = store.layers.get(number) else {
            return Ok(CacheLayer { append: self, number });
        };
        let pages = (&**layer as &dyn Any).downcast_ref::<LayerPages<D>>();
        let Some(pages) = pages.filter(|pages| pages.device == *device) else {
            let home = layer.device();
            let text = format!("q is on {device:?}, but layer {number} of the cache is on {home}");
            return Err(Error::InvalidInput(text));
        };
        for (name, (given, kept)) in ["k", "v"].into_iter().zip(new.zip(pages.arrays.as_ref())) {
            let rows = |array: Geometry| (array.shape[1], array.row_type());
            let describe = |Geometry { dtype, shape: [_, heads, _, columns], .. }| {
                format!("{heads} heads of {columns} in {dtype}")
            };
            require!(
                rows(given) == rows(kept.like),
                "{name} has {}, but layer {number} of the cache has {}",
                describe(given),
                describe(kept.like)
            );
        }
        Ok(CacheLayer { append: self, number })
    }

    /// Stores this rank's `new` rows. An entry that is shorter than the longest has its tokens given to
    /// other ranks than those that keep them, by some shift round the ring, so its rows travel first.
    fn store<D: Device>(
        &self,
        link: &mut Link<D>,
        array: &mut PagedArray<D::Buffer>,
        new: View<D::Memory>,
    ) -> Result<()> {
        let (device, rank, ranks) = (link.device, link.group.rank(), self.partition.ranks);
        let mut by_shift = BTreeMap::<usize, Vec<usize>>::new();
        for (entry, added) in self.added.iter().enumerate().filter(|(_, added)| !added.is_empty()) {
            by_shift.entry((self.origin - added.start) % ranks).or_default().push(entry);
        }
        let mut write = |entry: usize, source: View<D::Memory>, from: usize| {
            let Range { start, end } = self.added[entry];
            let rows = [start, end].map(|position| position.saturating_sub(rank).div_ceil(ranks));
            array.write(device, entry, rows[0]..rows[1], source, from)
        };
        for entry in by_shift.remove(&0).unwrap_or_default() {
            write(entry, new, entry)?;
        }
        if by_shift.is_empty() {
            return Ok(());
        }

        let [_, heads, tokens, columns] = new.shape();
        let sends = by_shift.iter().map(|(shift, entries)| {
            let all = entries.iter().flat_map(|entry| entry * heads..(entry + 1) * heads);
            let spans = all.flat_map(|head| new.geometry.spans(head, 0..tokens)).collect();
            Outgoing { peer: (rank + ranks - shift) % ranks, spans }
        });
        let arriving = |shift: usize, entries: &[usize]| {
            let tokens = self.partition.shard((rank + shift) % ranks).len();
            Geometry::contiguous(new.dtype(), [entries.len(), heads, tokens, columns])
        };
        let receives = by_shift.iter().map(|(&shift, entries)| {
            Ok(Incoming { peer: (rank + shift) % ranks, bytes: arriving(shift, entries).bytes()? })
        });
        let arrived = link.exchange(new, sends, &receives.collect::<Result<Vec<_>>>()?)?;
        for ((&shift, entries), buffer) in by_shift.iter().zip(arrived) {
            let Some(buffer) = buffer else { continue };
            let source = Strided { memory: (*buffer).borrow(), geometry: arriving(shift, entries) };
            entries.iter().enumerate().try_for_each(|(from, &entry)| write(entry, source, from))?;
            link.reclaim(buffer);
        }
        Ok(())
    }
}

impl CacheLayer<'_> {
    /// Stores the `new` keys and values, and then calls `attend` with each page that the step needs.
    pub(crate) fn append<D: Device, T>(
        self,
        link: &mut Link<D>,
        new: Kv<View<D::Memory>>,
        attend: impl FnOnce(&mut Link<D>, &[Kv<View<D::Memory>>]) -> Result<T>,
    ) -> Result<T> {
        let (append, device, mut store) = (self.append, link.device, lock(&self.append.store));
        if store.layers.len() == self.number {
            let arrays = new.map(|new| PagedArray::new(new.geometry, append.paging));
            store.layers.push(Box::new(LayerPages { device: device.clone(), arrays }));
        }
        store.pending.start += 1;
        let layer: &mut dyn Any = &mut *store.layers[self.number];
        let elsewhere = || Error::InvalidInput(format!("{self} is on another device"));
        let LayerPages::<D> { arrays, .. } = layer.downcast_mut().ok_or_else(elsewhere)?;
        for (array, new) in arrays.as_mut().zip(new) {
            append.store(link, array, new)?;
            append.pages.iter().try_for_each(|rows| array.page(device, rows).map(drop))?;
        }
        let page =
            |rows: &Range<usize>| arrays.as_ref().map(|array| array.pages[&rows.start].view());
        attend(link, &append.pages.iter().map(page).collect::<Vec<_>>())
    }
}
