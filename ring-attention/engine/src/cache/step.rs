//! One step: each layer's call stores its new keys and values, then attends to all that are kept.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use comm_core::Communicator;

use super::{
    layer::{copy, quantized},
    ledger::Change,
    slots::{Member, Packing, Slots},
    step_plan::{Apart, StepPlan},
    store::{SharedStore, Store},
    tokens::Tokens,
};
use crate::{
    device::{Device, Geometry, Strided, View},
    error::{Result, require},
    exec::{Incoming, Link, Outgoing, OwnKeys},
    plan::{Cluster, ShardedSequence},
    spec::{Kv, Quantization, Sequence},
};

pub(crate) struct CacheStep {
    store: SharedStore,
    version: u64,
    members: Vec<Member>,
    packing: Packing,
    /// The length of the longest sequence before the step.
    pub(crate) origin: usize,
    /// The entries whose tokens are given to other ranks than those that keep them, by how far round
    /// the ring. Only a padded step has any but those of 0.
    by_shift: BTreeMap<usize, Vec<usize>>,
    groups: Vec<StepPlan>,
    pub(crate) quantization: Option<Quantization>,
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
#[derive(Clone, Copy)]
pub(crate) struct CacheLayer<'a> {
    step: &'a CacheStep,
    number: usize,
    group: &'a StepPlan,
}

impl fmt::Display for CacheLayer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {} of a cache", self.number)
    }
}

impl CacheStep {
    /// Gives the sequences room for their `tokens`, and plans the calls. If it fails, nothing has changed.
    pub(crate) fn new(
        shared: &SharedStore,
        tokens: Vec<Tokens>,
        packing: Packing,
        cluster: &Cluster,
    ) -> Result<Self> {
        let store = &mut *shared.lock();
        let (members, change) = make_room(store, tokens, packing)?;
        let histories = Vec::from_iter(change.histories.iter().map(|(_, history)| history));
        let slots = Slots { members: &members, histories: &histories, packing };
        let plan = |number| StepPlan::new(store, number, &slots, cluster);
        let mut groups = (0..store.ledger.groups.len()).map(plan).collect::<Result<Vec<_>>>()?;
        let (origin, ranks, quantization) =
            (slots.origin(), cluster.ranks(), store.config().quantization);

        store.commit(change);
        store
            .await_layers(members.iter().map(|it| (it.tokens.sequence, it.start)).collect(), false);
        locate(store, &members, packing, &mut groups).inspect_err(|_| store.abandon())?;
        let mut by_shift = BTreeMap::<usize, Vec<usize>>::new();
        match packing {
            Packing::Packed => drop(by_shift.insert(0, vec![0])),
            Packing::Padded => members.iter().filter(|it| it.tokens.count > 0).for_each(|it| {
                by_shift.entry((origin - it.start) % ranks).or_default().push(it.entry);
            }),
        }
        let (store, version, asked) = (shared.clone(), store.version, Asked::default());
        Ok(Self { store, version, members, packing, origin, by_shift, groups, quantization, asked })
    }

    pub(crate) fn is_padded(&self) -> bool {
        self.packing == Packing::Padded
    }

    pub(crate) fn batch(&self) -> usize {
        self.groups[0].tables.len()
    }

    /// Whether the token after the one at this `column` of an `entry` is its label.
    pub(crate) fn has_label(&self, entry: usize, column: usize) -> bool {
        let after = self.members.partition_point(|it| (it.entry, it.column) <= (entry, column));
        self.members[..after].last().is_some_and(|it| it.tokens.predicts_next(column - it.column))
    }

    pub(crate) fn layer(&self, number: usize) -> Result<CacheLayer<'_>> {
        self.layer_in(&self.store.lock(), number)
    }

    fn layer_in(&self, store: &Store, number: usize) -> Result<CacheLayer<'_>> {
        store.check_layer(number)?;
        Ok(CacheLayer { step: self, number, group: &self.groups[store.ledger.group_of[number]] })
    }

    /// The layer of a call on a `batch`: the one that is `named`, or else the first that has had none.
    pub(crate) fn turn(&self, named: Option<usize>, batch: usize) -> Result<CacheLayer<'_>> {
        let store = self.store.lock();
        let number = named.or(store.unfinished.layers.last().copied()).unwrap_or(0);
        self.check_turn(&store, number)?;
        // `positions` has no way to fail, so the call that would use them does.
        if self.is_padded() && self.asked.shared.load(Relaxed) && !self.asked.by_entry.load(Relaxed)
        {
            for Member { tokens, start, entry, .. } in &self.members {
                require!(
                    tokens.count == 0 || *start == self.origin,
                    "positions() counts on from {}, but the new tokens of entry {entry} start at \
                     {start}: take each entry's positions from positions_in(entry)",
                    self.origin
                );
            }
        }
        let own = self.batch();
        require!(batch == own, "q has a batch of {batch}, but the cache's step has one of {own}");
        self.layer_in(&store, number)
    }

    fn check_turn(&self, store: &Store, number: usize) -> Result<()> {
        require!(
            store.version == self.version,
            "the cache has changed since this step was made: use the attention of its latest step"
        );
        let (missing, layers) = (&store.unfinished.layers, store.layers.len());
        require!(
            !missing.is_empty(),
            "all {layers} layers of the cache have had their call in this step: make another first"
        );
        require!(
            missing.iter().rev().any(|&layer| layer == number),
            "layer {number} of the cache has had its call in this step"
        );
        Ok(())
    }
}

/// Checks a step, and works out the change that gives its sequences room.
fn make_room(
    store: &Store,
    tokens: Vec<Tokens>,
    packing: Packing,
) -> Result<(Vec<Member>, Change)> {
    store.check_finished()?;
    let (ledger, limit) = (&store.ledger, Sequence::MAX_TOKENS);
    let mut change = ledger.begin(tokens.iter().map(|tokens| tokens.sequence))?;
    let (mut members, mut seen, mut total) = (Vec::new(), BTreeSet::new(), 0usize);
    for (tokens, (id, history)) in tokens.into_iter().zip(&mut change.histories) {
        tokens.check()?;
        require!(
            packing == Packing::Packed || tokens.parents.is_none(),
            "{id} has drafts in a padded step, but they need a packed one"
        );
        require!(seen.insert(*id), "{id} is in the step twice");
        require!(
            history.drafts.is_empty(),
            "{id} has drafts: keep a branch of them, or truncate it to its length to drop them"
        );
        let (start, count) = (history.length, tokens.count);
        let (entry, column) =
            if packing == Packing::Packed { (0, total) } else { (members.len(), 0) };
        total = total.saturating_add(count);
        let most = total.max(start.saturating_add(count));
        require!(most <= limit, "{most} tokens are past the limit of {limit}");
        history.forget(
            start.saturating_sub(ledger.config.rollback),
            &ledger.groups,
            &mut change.pools,
        );
        members.push(Member { tokens, start, entry, column, is_hidden: false });
    }
    require!(total > 0, "a step needs at least one token");
    // Pages are taken only now that the windows have released theirs.
    for (member, (_, history)) in members.iter().zip(&mut change.histories) {
        if member.tokens.count > 0 {
            history.extend(&member.tokens, &ledger.groups, &mut change.pools);
        }
    }
    ledger.check(&change)?;
    Ok((members, change))
}

fn locate(
    store: &Store,
    members: &[Member],
    packing: Packing,
    groups: &mut [StepPlan],
) -> Result<()> {
    let histories = members.iter().map(|member| store.ledger.history(member.tokens.sequence));
    let histories = histories.collect::<Result<Vec<_>>>()?;
    let histories = &Vec::from_iter(histories.iter().map(AsRef::as_ref));
    let slots = Slots { members, histories, packing };
    groups.iter_mut().enumerate().try_for_each(|(number, plan)| plan.locate(store, number, &slots))
}

impl<'a> CacheLayer<'a> {
    pub(crate) fn sharded(&self) -> &'a Arc<ShardedSequence> {
        &self.group.sharded
    }

    pub(crate) fn apart(&self) -> Option<&'a Apart> {
        self.group.apart.as_ref()
    }

    /// Refuses `new` keys and values on this device that do not suit it.
    pub(crate) fn admit<D: Device>(&self, device: &D, new: Kv<Geometry>) -> Result<()> {
        self.step.store.lock().admit(self.number, device, new)
    }

    /// Stores the `new` keys and values, and then calls `attend` with all that this rank has.
    pub(crate) fn append<D: Device, T>(
        self,
        link: &mut Link<D>,
        new: Kv<View<D::Memory>>,
        attend: impl FnOnce(&mut Link<D>, &OwnKeys<D::Memory>) -> Result<T>,
    ) -> Result<T> {
        let (Self { step, number, group }, device) = (self, link.device);
        let mut store = step.store.lock();
        // Another thread may have changed the cache while the ranks agreed on the call.
        step.check_turn(&store, number)?;
        let arrays = store.open(number, device, new.map(|new| new.geometry))?;
        for (array, new) in arrays.as_mut().zip(new) {
            let quantized = quantized(device, new, step.quantization)?;
            self.write(link, array, quantized.as_ref().map_or(new, Strided::view))?;
        }
        let arrays = arrays.as_ref().map(|array| {
            let mut view = array.view();
            // Every entry reads the one pool.
            view.geometry.shape[0] = step.batch();
            view
        });
        attend(link, &OwnKeys { arrays, pages: &group.tables })
    }

    /// Stores this rank's `new` rows, once those that another rank keeps have changed hands.
    fn write<D: Device>(
        &self,
        link: &mut Link<D>,
        array: &mut Strided<D::Buffer>,
        new: View<D::Memory>,
    ) -> Result<()> {
        let (device, rank, ranks) = (link.device, link.group.rank(), link.group.world_size());
        let writes =
            |entry: usize, from| self.group.writes[entry].iter().map(move |&run| (from, run));
        let staying = self.step.by_shift.get(&0).into_iter().flatten();
        copy(device, array, new, staying.flat_map(|&entry| writes(entry, entry)))?;
        let moving = self.step.by_shift.range(1..);
        if moving.clone().next().is_none() {
            return Ok(());
        }

        let [_, heads, tokens, columns] = new.shape();
        let sends = moving.clone().map(|(shift, entries)| {
            let all = entries.iter().flat_map(|entry| entry * heads..(entry + 1) * heads);
            let spans = all.flat_map(|head| new.geometry.spans(head, 0..tokens)).collect();
            Outgoing { peer: (rank + ranks - shift) % ranks, spans }
        });
        let arriving = |shift: usize, entries: &[usize]| {
            let tokens = self.sharded().partitions.keys.shard((rank + shift) % ranks).len();
            Geometry::contiguous(new.dtype(), [entries.len(), heads, tokens, columns])
        };
        let receives = moving.clone().map(|(&shift, entries)| {
            Ok(Incoming { peer: (rank + shift) % ranks, bytes: arriving(shift, entries).bytes()? })
        });
        let arrived = link.exchange(new, sends, &receives.collect::<Result<Vec<_>>>()?)?;
        for ((&shift, entries), buffer) in moving.zip(arrived) {
            let Some(buffer) = buffer else { continue };
            let source = Strided { memory: (*buffer).borrow(), geometry: arriving(shift, entries) };
            let copies = entries.iter().enumerate().flat_map(|(from, &entry)| writes(entry, from));
            copy(device, array, source, copies)?;
            link.reclaim(buffer);
        }
        Ok(())
    }
}
