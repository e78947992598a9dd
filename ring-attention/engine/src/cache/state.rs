//! The lengths of a cache's entries, and the pages that those need.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

use super::{
    append::{Append, Asked, Store, lock},
    config::CacheConfig,
    pages::Paging,
};
use crate::{
    error::{Result, require},
    plan::{Cluster, Pages, Partition, Partitions, ShardedSequence},
    spec::{Interval, IntervalSet, Layout, Local, Sequence},
};

/// All of a [`Cache`](crate::Cache) but its rank.
pub(crate) struct CacheState {
    ranks: usize,
    pub(crate) config: CacheConfig,
    paging: Paging,
    lengths: Vec<usize>,
    /// For each entry, its length before the latest append, and the first position that is kept.
    settled: Vec<usize>,
    kept: Vec<usize>,
    store: Arc<Mutex<Store>>,
}

impl CacheState {
    pub(crate) fn new(config: CacheConfig, ranks: usize) -> Result<Self> {
        config.check()?;
        let [lengths, settled, kept] = [(); 3].map(|()| vec![0; config.batch]);
        let paging = Paging::new(&config, ranks);
        Ok(Self { ranks, config, paging, lengths, settled, kept, store: Arc::default() })
    }

    pub(crate) fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    pub(crate) fn bytes(&self) -> usize {
        lock(&self.store).layers.iter().map(|layer| layer.bytes()).sum()
    }

    /// Adds so many tokens to each entry. Returns what their calls attend over, and what they store.
    pub(crate) fn append(
        &mut self,
        tokens: &[usize],
        cluster: &Cluster,
        rank: usize,
    ) -> Result<(ShardedSequence, Append)> {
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
        let (ranks, pages) = (self.ranks, self.pages(&kept, &lengths));
        let page = |rows: &Range<usize>| {
            Partition::striped(rows.start * ranks..rows.end * ranks, ranks, 0)
        };
        let all = Partition::striped(pages[0].start * ranks..total, ranks, 0);
        let keys = Pages { all, each: pages.iter().map(page).collect() };
        let partition = Partition::striped(0..count, ranks, origin % ranks);
        let partitions = Partitions { queries: partition.clone(), keys: partition.clone() };
        let sharded =
            ShardedSequence::partitioned(sequence, Layout::Striped, partitions, cluster, rank)?;

        (self.settled, self.kept) = (std::mem::replace(&mut self.lengths, lengths), kept);
        let (store, version) = (self.store.clone(), self.change(&pages, self.config.layers));
        let (paging, asked) = (self.paging, Asked::default());
        let append = Append { store, version, paging, pages, partition, added, origin, asked };
        Ok((sharded.over_pages(keys), append))
    }

    pub(crate) fn truncate(&mut self, lengths: &[usize]) -> Result<()> {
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
        let layer: &dyn std::any::Any = &*store.layers[0];
        let layer: &super::pages::LayerPages<crate::device::cpu::Cpu> =
            layer.downcast_ref().unwrap();
        layer
            .arrays
            .k
            .pages
            .values()
            .map(|page| page.view::<[u8]>().memory.as_ptr().addr())
            .collect()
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
        let ranks = self.ranks;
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
        store.layers.iter_mut().for_each(|layer| layer.keep(pages));
        (store.version, store.pending) = (store.version + 1, 0..layers);
        store.version
    }
}
