use std::{fmt, sync::Arc};

use comm_core::Communicator;

use super::{attention::Attention, inputs::Readable, rank::Rank};
use crate::{
    cache::{CacheConfig, CacheStep, KeysAndValues, Packing, SequenceId, SharedStore, Tokens},
    device::{Device, View},
    error::{Result, require},
    spec::Kv,
};

/// The keys and values of a model's layers, in pages that are sharded evenly over the ranks.
///
/// A [`step`](Self::step) gives some sequences new tokens, and returns an [`Attention`] for those, which
/// is used like any other. Each layer has one call of it, which stores its keys and values, and attends
/// causally to all that the layer has of each sequence. [`append`](Self::append) does the same for a
/// fixed batch.
///
/// All ranks make the same changes. Only [`read`](Self::read) and [`write`](Self::write) send anything;
/// ranks that differ get an error from the next call. A change that is refused leaves the cache as it was.
pub struct Cache {
    rank: Rank,
    store: SharedStore,
    /// Of the batch's entries: as of the latest change, and in a new cache.
    lengths: Vec<usize>,
    zeros: Vec<usize>,
}

impl Rank {
    /// An empty cache. It takes memory as it grows, and sends nothing.
    pub fn cache(&self, config: CacheConfig) -> Result<Cache> {
        let batch = config.batch;
        let store = SharedStore::new(config, self.rank(), self.world_size())?;
        Ok(Cache { rank: self.clone(), store, lengths: vec![0; batch], zeros: vec![0; batch] })
    }
}

impl Cache {
    /// The rank that it belongs to.
    pub fn rank(&self) -> &Rank {
        &self.rank
    }

    /// A new sequence, with no tokens.
    pub fn add(&mut self) -> SequenceId {
        self.store.lock().add()
    }

    /// A new sequence with the tokens and drafts of another. They share their pages, and a page is
    /// copied only when one of them writes to it.
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId> {
        self.store.lock().fork(sequence)
    }

    /// Ends a sequence, and frees the pages that no other shares. It [abandons](Self::abandon) the latest step.
    pub fn remove(&mut self, sequence: SequenceId) -> Result<()> {
        let removed = self.store.lock().remove(sequence);
        self.changed(removed)
    }

    /// The tokens that a sequence has had, including any that a window has dropped, but not its drafts.
    pub fn length(&self, sequence: SequenceId) -> Result<usize> {
        self.store.lock().length(sequence)
    }

    /// Adds tokens to any sequences: whole prompts, chunks of them, next tokens or drafts. The step's
    /// tensors have a batch of one, in which the tokens are packed in this order. Each layer must then
    /// have one call, in which a rank passes its share of those tokens.
    pub fn step(
        &mut self,
        tokens: impl IntoIterator<Item = impl Into<Tokens>>,
    ) -> Result<Attention> {
        self.begin(tokens.into_iter().map(Into::into).collect(), Packing::Packed)
    }

    /// A [`step`](Self::step) whose tensors have an entry for each of the sequences. It has as many
    /// tokens as the longest; in the others, padding follows the real ones, and is neither stored nor seen.
    pub fn padded_step(
        &mut self,
        tokens: impl IntoIterator<Item = impl Into<Tokens>>,
    ) -> Result<Attention> {
        self.begin(tokens.into_iter().map(Into::into).collect(), Packing::Padded)
    }

    /// Makes the branch that ends in the draft `last` a sequence's next tokens, and drops its other
    /// [drafts](Tokens::tree). To drop them all, [`shorten`](Self::shorten) it to its length.
    pub fn keep(&mut self, sequence: SequenceId, last: usize) -> Result<()> {
        self.store.lock().keep(sequence, last)
    }

    /// Drops a sequence's tokens from `length` on. It [abandons](Self::abandon) the latest step.
    ///
    /// Under a window, it can go back to the [rollback](CacheConfig::rollback) before the start of its
    /// latest step, or to its first tokens.
    pub fn shorten(&mut self, sequence: SequenceId, length: usize) -> Result<()> {
        let cut = self.store.lock().truncate([(sequence, length)].into_iter());
        self.changed(cut)
    }

    /// Takes back the tokens of the latest step or [load](Self::load), unless all layers have stored them.
    pub fn abandon(&mut self) {
        self.store.lock().abandon();
        self.changed(());
    }

    /// What this rank's pages in use hold. It is the same on every rank.
    pub fn bytes(&self) -> usize {
        self.store.lock().bytes()
    }

    /// What is left of the [budget](CacheConfig::budget), if there is one.
    pub fn free_bytes(&self) -> Option<usize> {
        self.store.lock().free_bytes()
    }

    /// The memory that this rank has allocated for pages, in use or not.
    pub fn reserved_bytes(&self) -> usize {
        self.store.lock().reserved_bytes()
    }

    /// Gives every rank the keys and values that one layer has of a sequence. It is collective.
    ///
    /// Under a window they are those that its next token would see: the first tokens, and then the most
    /// recent. A [quantized](CacheConfig::quantize) cache gives f32.
    pub fn read(&self, sequence: SequenceId, layer: usize) -> Result<KeysAndValues> {
        let call = self.store.lock().check_read(sequence, layer);
        self.rank.collective(call, |_, ranks| self.store.lock().read(sequence, layer, ranks))
    }

    /// A new sequence of this `length`. Each layer must then be [written](Self::write).
    pub fn load(&mut self, length: usize) -> Result<SequenceId> {
        let loaded = self.store.lock().load(length);
        self.changed(loaded)
    }

    /// Puts in one layer's keys and values of the sequence that is being [loaded](Self::load). It is
    /// collective: every rank passes the same, and keeps its share.
    ///
    /// Each is `[1, K/V heads, tokens, columns]`, with all the sequence's tokens or with those that
    /// [`read`](Self::read) would give. They may come from a cache on any number of ranks.
    pub fn write<D: Device>(
        &mut self,
        device: &D,
        sequence: SequenceId,
        layer: usize,
        k: View<D::Memory>,
        v: View<D::Memory>,
    ) -> Result<()> {
        let given = Kv { k, v };
        let check = || {
            device.check_view("k", k).and(device.check_view("v", v))?;
            require!(
                device.supports(k.dtype()),
                "k is {}, which {device:?} cannot read",
                k.dtype()
            );
            self.store.lock().check_write(sequence, layer, device, given.map(|view| view.geometry))
        };
        device.on_stream(|| {
            self.rank.collective(check(), |_, _| {
                let readable = given.try_map(|view| Readable::rows(device, view))?;
                self.store.lock().write(
                    sequence,
                    layer,
                    device,
                    readable.as_ref().map(Readable::view),
                )
            })
        })
    }

    /// The tokens that each entry of the [batch](CacheConfig::batch) has had, including any that a
    /// window has dropped.
    pub fn lengths(&self) -> &[usize] {
        // A call can take back the very first step, when it shows that to be over the budget.
        if self.store.lock().is_new() { &self.zeros } else { &self.lengths }
    }

    /// A [`padded_step`](Self::padded_step) that adds so many tokens to every entry of the
    /// [batch](CacheConfig::batch): a prompt, a chunk of one, or the next token.
    pub fn append(&mut self, tokens: usize) -> Result<Attention> {
        self.append_each(&vec![tokens; self.lengths.len()])
    }

    /// [`append`](Self::append), with a count for each entry.
    pub fn append_each(&mut self, tokens: &[usize]) -> Result<Attention> {
        self.padded_step(self.of_entries(tokens, "counts of tokens")?)
    }

    /// [Shortens](Self::shorten) each entry of the batch to its length here. A length of 0 frees the
    /// entry for another sequence.
    pub fn truncate(&mut self, lengths: &[usize]) -> Result<()> {
        let cut = self.store.lock().truncate(self.of_entries(lengths, "lengths")?);
        self.changed(cut)
    }

    fn of_entries<'a>(
        &self,
        values: &'a [usize],
        what: &str,
    ) -> Result<impl Iterator<Item = (SequenceId, usize)> + Clone + use<'a>> {
        let (given, batch) = (values.len(), self.lengths.len());
        require!(given == batch, "there are {given} {what}, but the cache has a batch of {batch}");
        Ok((0..).map(SequenceId::of_entry).zip(values.iter().copied()))
    }

    fn begin(&mut self, tokens: Vec<Tokens>, packing: Packing) -> Result<Attention> {
        let step = CacheStep::new(&self.store, tokens, packing, &self.rank.cluster);
        let step = self.changed(step)?;
        let (rank, sharded) = (self.rank.clone(), step.layer(0)?.sharded().clone());
        Ok(Attention { rank, sharded, step: Some(Arc::new(step)), layer: None })
    }

    fn changed<T>(&mut self, outcome: T) -> T {
        let store = self.store.lock();
        for (entry, length) in self.lengths.iter_mut().enumerate() {
            *length = store.length(SequenceId::of_entry(entry)).unwrap_or(0);
        }
        outcome
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layers = self.store.lock().config().layers;
        write!(f, "Cache({layers} layers, {} bytes)", self.bytes())
    }
}
