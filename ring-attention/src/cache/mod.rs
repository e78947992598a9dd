//! Keys and values that are kept from call to call, sharded over the ranks.

mod config;
mod pages;
mod step;

use std::{
    fmt,
    ops::Range,
    sync::{Arc, Mutex},
};

use comm_core::Communicator;
pub use config::CacheConfig;
use pages::Paging;
use step::{Asked, Store, lock};
pub(crate) use step::{Layer, Step};

use crate::{
    Attention, Layout, Result, RingAttention, Sequence,
    error::require,
    interval::{Interval, IntervalSet, Local},
    layout::Deal,
    split::{Pages, Split},
};

/// The keys and values of a model's layers, sharded evenly over the ranks, for generating text.
///
/// [`append`](Self::append) gives an [`Attention`] for some new tokens, which is used like any other.
/// Its calls belong to the layers in turn: each stores its keys and values, and attends causally to
/// all that the layer has. So the same model code serves training, prefill and decoding.
///
/// ```
/// use burn::tensor::{Device, Distribution, Tensor};
/// use ring_attention::{CacheConfig, RingAttention, SelfAttentionConfig};
///
/// let (ring, device) = (RingAttention::builder().build()?, Device::flex());
/// let config = SelfAttentionConfig::new(32, 4).rotary(1e4);
/// let layers = [config.init(&device)?, config.init(&device)?];
///
/// let mut cache = ring.cache(CacheConfig::new(layers.len()))?;
/// for tokens in [100, 1, 1] {
///     let attention = cache.append(tokens)?;
///     let embedded = Tensor::<3>::random([1, tokens, 32], Distribution::Default, &device);
///     let mut x = attention.shard(embedded, 1)?;
///     for layer in &layers {
///         x = layer.forward(x, &attention)?;
///     }
///     assert_eq!(attention.gather(x, 1)?.dims(), [1, tokens, 32]);
/// }
/// assert_eq!(cache.lengths(), [102]);
/// # Ok::<(), ring_attention::Error>(())
/// ```
///
/// All ranks make the same appends and truncations. Those send nothing; ranks that differ get an error
/// from the next call.
pub struct Cache {
    ring: RingAttention,
    config: CacheConfig,
    paging: Paging,
    lengths: Vec<usize>,
    /// For each entry, its length before the latest append, and the first position that is kept.
    settled: Vec<usize>,
    kept: Vec<usize>,
    store: Arc<Mutex<Store>>,
}

impl RingAttention {
    /// An empty cache. It takes memory as it grows, and sends nothing.
    pub fn cache(&self, config: CacheConfig) -> Result<Cache> {
        config.check()?;
        let [lengths, settled, kept] = [(); 3].map(|()| vec![0; config.batch]);
        let (ring, paging) = (self.clone(), Paging::new(&config, self.world_size()));
        Ok(Cache { ring, config, paging, lengths, settled, kept, store: Arc::default() })
    }
}

impl Cache {
    /// The tokens that each batch entry has had, including any that a window has dropped.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// The memory that this rank holds for all layers.
    pub fn bytes(&self) -> usize {
        lock(&self.store).layers.iter().map(|(_, shelves)| shelves.bytes()).sum()
    }

    /// Adds so many tokens to every entry: a prompt, a chunk of one, or the next token. Each layer
    /// must then have one call of the attention, in which a rank passes its share of those tokens.
    pub fn append(&mut self, tokens: usize) -> Result<Attention> {
        self.append_each(&vec![tokens; self.config.batch])
    }

    /// [`append`](Self::append), with a count for each entry. The step has as many tokens as the
    /// largest; in the other entries, padding follows the real ones, and is neither stored nor seen.
    pub fn append_each(&mut self, tokens: &[usize]) -> Result<Attention> {
        self.check_batch(tokens.len(), "counts of tokens")?;
        let pending = lock(&self.store).pending.clone();
        require!(
            pending.is_empty(),
            "only {} of the cache's {} layers have had their call since the last append: make the \
             rest, or truncate it away",
            pending.start,
            pending.end
        );
        let added =
            self.lengths.iter().zip(tokens).map(|(&start, &n)| start..start.saturating_add(n));
        let added: Vec<_> = added.collect();
        let most = |of: fn(&Range<usize>) -> usize| added.iter().map(of).max().unwrap_or(0);
        let (origin, count, total) = (most(|new| new.start), most(Range::len), most(|new| new.end));
        require!(count > 0, "an append needs at least one token");

        let mut sequence =
            Sequence::new(total).queries(count).causal().strategy(self.config.strategy);
        sequence.window_left = self.config.window;
        let lengths: Vec<_> = added.iter().map(|new| new.end).collect();
        if added.iter().any(|new| *new != added[0]) {
            sequence.query_offset = Some(added.iter().map(|new| new.start as i64).collect());
            sequence.key_lengths = Some(lengths.clone());
        }
        sequence.check(self.config.batch)?;

        let kept: Vec<_> = added.iter().map(|new| self.first_seen(new.start)).collect();
        let (ranks, pages) = (self.ring.world_size(), self.pages(&kept, &lengths));
        let page =
            |rows: &Range<usize>| Deal::striped(rows.start * ranks..rows.end * ranks, ranks, 0);
        let all = Deal::striped(pages[0].start * ranks..total, ranks, 0);
        let keys = Pages { all, each: pages.iter().map(page).collect() };
        let deal = Deal::striped(0..count, ranks, origin % ranks);
        let dealt = (Layout::Striped, [deal.clone(), deal.clone()], Some(keys));
        let split = Arc::new(Split::dealt(sequence, dealt, &self.ring.cluster, self.ring.rank())?);

        (self.settled, self.kept) = (std::mem::replace(&mut self.lengths, lengths), kept);
        let (store, version) = (self.store.clone(), self.change(&pages, self.config.layers));
        let (paging, asked) = (self.paging, Asked::default());
        let step = Step { store, version, paging, pages, deal, added, origin, asked };
        Ok(Attention { ring: self.ring.ring.clone(), split, step: Some(Arc::new(step)) })
    }

    /// Shortens each entry to its length here, as after tokens that were drafted and rejected. A length
    /// of 0 frees the entry for another sequence. Under a window, any other length must not be before
    /// the start of the latest append, as the keys that it would need are gone.
    pub fn truncate(&mut self, lengths: &[usize]) -> Result<()> {
        self.check_batch(lengths.len(), "lengths")?;
        let unfinished = !lock(&self.store).pending.is_empty();
        let stored = if unfinished { &self.settled } else { &self.lengths };
        for (entry, &length) in lengths.iter().enumerate() {
            let (most, kept) = (stored[entry], self.kept[entry]);
            require!(
                length <= most,
                "entry {entry} cannot be truncated to {length} tokens: all layers have only {most}"
            );
            require!(
                length == 0 || self.first_seen(length) >= kept,
                "entry {entry} cannot be truncated to {length} tokens: the window has dropped the \
                 keys before {kept}"
            );
        }
        self.lengths = lengths.to_vec();
        self.kept.iter_mut().zip(lengths).for_each(|(kept, &length)| *kept = length.min(*kept));
        self.change(&self.pages(&self.kept, lengths), 0);
        Ok(())
    }

    /// Where the first layer's pages of keys lie.
    #[cfg(test)]
    pub(crate) fn addresses(&self) -> Vec<usize> {
        let store = lock(&self.store);
        let shelves: &dyn std::any::Any = &*store.layers[0].1;
        let [keys, _]: &[pages::Shelf<burn::tensor::Bytes>; 2] = shelves.downcast_ref().unwrap();
        keys.pages.values().map(|page| page.as_ptr().addr()).collect()
    }

    fn check_batch(&self, given: usize, what: &str) -> Result<()> {
        let batch = self.config.batch;
        require!(given == batch, "there are {given} {what}, but the cache has a batch of {batch}");
        Ok(())
    }

    /// The first key that a query at `position` sees.
    fn first_seen(&self, position: usize) -> usize {
        self.config.window.map_or(0, |window| position.saturating_sub(window))
    }

    /// The pages in which any rank has any entry's positions from `starts` to `ends`.
    fn pages(&self, starts: &[usize], ends: &[usize]) -> Vec<Range<usize>> {
        let ranks = self.ring.world_size();
        let rows =
            |(start, end): (&usize, &usize)| Interval::new(start / ranks, end.div_ceil(ranks));
        let rows: IntervalSet<Local> = starts.iter().zip(ends).map(rows).collect();
        let mut pages: Vec<_> =
            rows.iter().flat_map(|run| self.paging.covering(run.start()..run.end())).collect();
        pages.dedup();
        pages
    }

    /// Drops all other pages, ends the latest step, and awaits calls for so many layers.
    fn change(&self, pages: &[Range<usize>], layers: usize) -> u64 {
        let mut store = lock(&self.store);
        store.layers.iter_mut().for_each(|(_, shelves)| shelves.keep(pages));
        (store.version, store.pending) = (store.version + 1, 0..layers);
        store.version
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cache({} layers, lengths {:?})", self.config.layers, self.lengths)
    }
}
