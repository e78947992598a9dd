//! What a cache has in common with the attention of its latest step: the books, and the layers.

use std::{
    any::Any,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::{
    config::CacheConfig,
    history::History,
    layer::{AnyLayer, Layer, Rows},
    ledger::{Change, Ledger},
    pool::Pool,
    tokens::SequenceId,
};
use crate::{
    device::{Device, Geometry, Strided},
    error::{Error, Result, require},
    spec::Kv,
};

#[derive(Clone)]
pub(crate) struct SharedStore(Arc<Mutex<Store>>);

impl SharedStore {
    pub(crate) fn new(config: CacheConfig, rank: usize, ranks: usize) -> Result<Self> {
        let ledger = Ledger::new(config, rank, ranks)?;
        let layers = ledger.group_of.iter().map(|_| None).collect();
        let store = Store { ledger, layers, version: 0, unfinished: Unfinished::default() };
        Ok(Self(Arc::new(Mutex::new(store))))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Store> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Store {
    pub(super) ledger: Ledger,
    /// `None` for one that has had no call.
    pub(super) layers: Vec<Option<Box<dyn AnyLayer>>>,
    /// Counts the changes that end a step.
    pub(super) version: u64,
    pub(super) unfinished: Unfinished,
}

/// The latest step, or the latest sequence to be loaded.
#[derive(Default)]
pub(super) struct Unfinished {
    /// The layers that have yet to store its tokens, falling.
    pub(super) layers: Vec<usize>,
    /// Its sequences, and the lengths that they had before.
    pub(super) starts: Vec<(SequenceId, usize)>,
    pub(super) is_load: bool,
}

impl Store {
    pub(crate) fn config(&self) -> &CacheConfig {
        &self.ledger.config
    }

    pub(crate) fn length(&self, id: SequenceId) -> Result<usize> {
        Ok(self.ledger.history(id)?.length)
    }

    /// Whether it has never completed a step, and has none under way.
    pub(crate) fn is_new(&self) -> bool {
        self.ledger.unsized_layers > 0 && self.ledger.pools.iter().all(|pool| pool.used() == 0)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.ledger.bytes()
    }

    pub(crate) fn free_bytes(&self) -> Option<usize> {
        self.config().budget.map(|budget| budget - self.bytes())
    }

    pub(crate) fn reserved_bytes(&self) -> usize {
        self.layers.iter().flatten().map(|layer| layer.reserved_bytes()).sum()
    }

    pub(crate) fn add(&mut self) -> SequenceId {
        self.ledger.add(History::new(self.ledger.groups.len()))
    }

    pub(crate) fn fork(&mut self, id: SequenceId) -> Result<SequenceId> {
        self.check_finished()?;
        let history = self.ledger.history(id)?.into_owned();
        Ok(self.ledger.add(history))
    }

    pub(crate) fn remove(&mut self, id: SequenceId) -> Result<()> {
        self.ledger.history(id)?;
        self.abandon();
        self.ledger.remove(id);
        self.free_empty_pools();
        Ok(())
    }

    /// Cuts all the sequences to their lengths, or none.
    pub(crate) fn truncate(
        &mut self,
        lengths: impl Iterator<Item = (SequenceId, usize)> + Clone,
    ) -> Result<()> {
        let mut starts = self.unstored().to_vec();
        starts.sort_unstable();
        for (id, length) in lengths.clone() {
            let (history, start) =
                (self.ledger.history(id)?, starts.binary_search_by_key(&id, |it| it.0));
            let stored = start.map_or(history.length, |at| starts[at].1);
            history.check_cut(id, length, stored, &self.ledger.groups)?;
        }
        self.abandon();
        lengths.for_each(|(id, length)| self.ledger.cut(id, length));
        self.free_empty_pools();
        Ok(())
    }

    pub(crate) fn keep(&mut self, id: SequenceId, last: usize) -> Result<()> {
        self.check_finished()?;
        let mut change = self.ledger.begin([id].into_iter())?;
        let history = &mut change.histories[0].1;
        let drafts = history.drafts.len();
        require!(last < drafts, "{id} has {drafts} drafts, so draft {last} cannot be kept");
        history.keep(last, &self.ledger.groups, &mut change.pools);
        self.ledger.check(&change)?;
        self.commit(change);
        Ok(())
    }

    /// Ends the latest step. If some layer has not stored its tokens, they are taken back.
    pub(crate) fn abandon(&mut self) {
        let starts = self.unstored().to_vec();
        starts.into_iter().for_each(|(id, start)| self.ledger.cut(id, start));
        (self.version, self.unfinished) = (self.version + 1, Unfinished::default());
        self.free_empty_pools();
    }

    fn unstored(&self) -> &[(SequenceId, usize)] {
        if self.unfinished.layers.is_empty() { &[] } else { &self.unfinished.starts }
    }

    fn free_empty_pools(&mut self) {
        let Ledger { pools, group_of, .. } = &mut self.ledger;
        for (layer, &group) in self.layers.iter_mut().zip(&*group_of) {
            if pools[group].used() == 0 {
                pools[group] = Pool::default();
                layer.iter_mut().for_each(|layer| layer.clear());
            }
        }
    }

    pub(super) fn check_finished(&self) -> Result<()> {
        let (Unfinished { layers: missing, is_load, .. }, all) =
            (&self.unfinished, self.layers.len());
        let Some(next) = missing.last() else { return Ok(()) };
        let done = if *is_load {
            "been written since the last load"
        } else {
            "had their call in the last step"
        };
        Err(Error::InvalidInput(format!(
            "only {} of the cache's {all} layers have {done}, and layer {next} has not: finish it, or \
             abandon it",
            all - missing.len()
        )))
    }

    /// Makes a change that has been [checked](Ledger::check), and ends the latest step.
    pub(super) fn commit(&mut self, change: Change) {
        let moves: Vec<_> = self.ledger.commit(change).into_iter().map(Arc::new).collect();
        for (layer, &group) in self.layers.iter_mut().zip(&self.ledger.group_of) {
            let moves = &moves[group];
            if let Some(layer) =
                layer.as_mut().filter(|_| moves.resize.is_some() || !moves.copies.is_empty())
            {
                layer.queue(moves.clone());
            }
        }
        (self.version, self.unfinished) = (self.version + 1, Unfinished::default());
    }

    /// Has every layer owe its rows of some sequences, from their `starts` on.
    pub(super) fn await_layers(&mut self, starts: Vec<(SequenceId, usize)>, is_load: bool) {
        let layers = (0..self.layers.len()).rev().collect();
        self.unfinished = Unfinished { layers, starts, is_load };
    }

    pub(super) fn check_layer(&self, number: usize) -> Result<()> {
        let layers = self.layers.len();
        require!(number < layers, "there is no layer {number} in a cache of {layers} layers");
        Ok(())
    }

    /// Refuses `given` keys and values that do not suit a layer. The size of a layer's rows is not known
    /// before its first call. So if they then exceed the budget, the step is taken back here.
    pub(super) fn admit<D: Device>(
        &mut self,
        number: usize,
        device: &D,
        given: Kv<Geometry>,
    ) -> Result<()> {
        let rows = given.map(|given| Rows::new::<D>(given, self.config().quantization));
        let Some(layer) = &self.layers[number] else {
            let pages = self.ledger.pools[self.ledger.group_of[number]].used();
            let more = pages.saturating_mul(rows.k.page_bytes() + rows.v.page_bytes());
            let verdict = self.ledger.check_budget(self.bytes().saturating_add(more), 0);
            return verdict.inspect_err(|_| self.abandon());
        };
        let own = (&**layer as &dyn Any).downcast_ref::<Layer<D>>();
        require!(
            own.is_some_and(|layer| layer.device == *device),
            "k is on {device:?}, but layer {number} of the cache is on {}",
            layer.device()
        );
        for (name, (given, kept)) in ["k", "v"].into_iter().zip(rows.zip(layer.rows())) {
            let describe = |Rows { heads, plain, .. }| match self.config().quantization {
                Some(format) => format!("{heads} heads of {} for {format}", plain.columns),
                None => format!("{heads} heads of {} in {}", plain.columns, plain.dtype),
            };
            require!(
                given == kept,
                "{name} has {}, but layer {number} of the cache has {}",
                describe(given),
                describe(kept)
            );
        }
        Ok(())
    }

    /// The arrays of a layer, for `given` rows that have been [admitted](Self::admit) to be written to.
    pub(super) fn open<D: Device>(
        &mut self,
        number: usize,
        device: &D,
        given: Kv<Geometry>,
    ) -> Result<&mut Kv<Strided<D::Buffer>>> {
        let Self { ledger, layers, unfinished, .. } = self;
        if unfinished.layers.len() == layers.len() {
            // Pools shrink before any grows, so that together they stay within the budget.
            for (layer, &group) in layers.iter_mut().zip(&ledger.group_of) {
                let capacity = ledger.pools[group].capacity;
                let layer = layer.as_mut().and_then(|layer| on_device(layer, device));
                layer
                    .filter(|layer| layer.is_oversized(capacity))
                    .map(Layer::catch_up)
                    .transpose()?;
            }
        }
        let at = unfinished.layers.iter().rposition(|&layer| layer == number);
        at.map(|at| unfinished.layers.remove(at));

        let group = ledger.group_of[number];
        let layer = layers[number].get_or_insert_with(|| {
            let rows = given.map(|given| Rows::new::<D>(given, ledger.config.quantization));
            ledger.groups[group].page_bytes += rows.k.page_bytes() + rows.v.page_bytes();
            ledger.unsized_layers -= 1;
            Box::new(Layer::new(device, rows))
        });
        let elsewhere = || Error::InvalidInput(format!("layer {number} is on another device"));
        on_device(layer, device).ok_or_else(elsewhere)?.arrays(ledger.pools[group].capacity)
    }
}

/// The `layer`, if it is on `device`. Its work then joins that handle's stream.
fn on_device<'a, D: Device>(
    layer: &'a mut Box<dyn AnyLayer>,
    device: &D,
) -> Option<&'a mut Layer<D>> {
    let layer = (&mut **layer as &mut dyn Any).downcast_mut::<Layer<D>>()?;
    (layer.device == *device).then(|| {
        layer.device.clone_from(device);
        layer
    })
}
