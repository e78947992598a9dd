//! The books of a cache: its sequences, and which pages they have.

use std::{borrow::Cow, collections::BTreeMap};

use super::{
    config::CacheConfig,
    group::Group,
    history::History,
    pool::{Moves, Pool},
    tokens::SequenceId,
};
use crate::{
    error::{Error, Result, require},
    spec::{PAGE_ROWS, Sequence},
};

/// Kernels number a pool's rows in 32 bits.
const MAX_PAGES: usize = Sequence::MAX_TOKENS * 8 / PAGE_ROWS;

pub(super) struct Ledger {
    pub(super) config: CacheConfig,
    pub(super) groups: Vec<Group>,
    /// For each layer, its group.
    pub(super) group_of: Vec<usize>,
    /// How many layers have had no call, so that the size of their rows is not known.
    pub(super) unsized_layers: usize,
    pub(super) pools: Vec<Pool>,
    /// An entry of the batch is missing until it gets a token.
    histories: BTreeMap<SequenceId, History>,
    next: SequenceId,
}

/// A change that may take pages. It works on copies, so that it can be refused.
pub(super) struct Change {
    pub(super) pools: Vec<Pool>,
    pub(super) histories: Vec<(SequenceId, History)>,
}

impl Ledger {
    pub(super) fn new(config: CacheConfig, rank: usize, ranks: usize) -> Result<Self> {
        config.check()?;
        let mut groups: Vec<Group> = Vec::new();
        let group_of = (0..config.layers).map(|layer| {
            let window = config.window_of(layer);
            groups.iter().position(|group| group.window == window).unwrap_or_else(|| {
                groups.push(Group { window, rank, ranks, page_bytes: 0 });
                groups.len() - 1
            })
        });
        Ok(Self {
            group_of: group_of.collect(),
            unsized_layers: config.layers,
            pools: vec![Pool::default(); groups.len()],
            groups,
            config,
            histories: BTreeMap::new(),
            next: SequenceId(0),
        })
    }

    pub(super) fn history(&self, id: SequenceId) -> Result<Cow<'_, History>> {
        if let Some(history) = self.histories.get(&id) {
            return Ok(Cow::Borrowed(history));
        }
        require!(
            id.entry().is_some_and(|entry| entry < self.config.batch),
            "the cache has no {id}{}",
            if id < self.next { ": it has been removed" } else { "" }
        );
        Ok(Cow::Owned(History::new(self.groups.len())))
    }

    /// The sequence that [`add`](Self::add) would make.
    pub(super) fn next_id(&self) -> SequenceId {
        self.next
    }

    /// Makes a sequence that shares the pages of a `history`.
    pub(super) fn add(&mut self, history: History) -> SequenceId {
        for (pages, pool) in history.pages.iter().zip(&mut self.pools) {
            pages.numbers.iter().for_each(|&page| pool.share(page));
        }
        let id = self.next;
        self.histories.insert(id, history);
        self.next.0 += 1;
        id
    }

    /// The `length` must have been [checked](History::check_cut).
    pub(super) fn cut(&mut self, id: SequenceId, length: usize) {
        if let Some(history) = self.histories.get_mut(&id) {
            history.cut(length, &self.groups, &mut self.pools);
        }
    }

    pub(super) fn remove(&mut self, id: SequenceId) {
        self.cut(id, 0);
        self.histories.remove(&id);
    }

    /// What so many `pages` of each group take on a rank.
    fn bytes_of(&self, pages: impl Iterator<Item = usize>) -> usize {
        let each = pages.zip(&self.groups).map(|(pages, it)| pages.saturating_mul(it.page_bytes));
        each.fold(0, usize::saturating_add)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes_of(self.pools.iter().map(Pool::used))
    }

    /// Refuses to hold `bytes` in all, when the cache would otherwise hold so many as it had `before`.
    pub(super) fn check_budget(&self, bytes: usize, before: usize) -> Result<()> {
        match self.config.budget.filter(|&budget| bytes > budget) {
            Some(budget) => Err(Error::CacheFull { needed: bytes - before, free: budget - before }),
            None => Ok(()),
        }
    }

    pub(super) fn begin(&self, ids: impl Iterator<Item = SequenceId>) -> Result<Change> {
        let histories = ids.map(|id| Ok((id, self.history(id)?.into_owned())));
        Ok(Change { pools: self.pools.clone(), histories: histories.collect::<Result<_>>()? })
    }

    pub(super) fn check(&self, change: &Change) -> Result<()> {
        let used = || change.pools.iter().map(Pool::used);
        self.check_budget(self.bytes_of(used()), self.bytes())?;
        require!(
            used().all(|pages| pages <= MAX_PAGES),
            "the cache would have more pages than the limit of {MAX_PAGES}"
        );
        Ok(())
    }

    /// Makes a change that has been [checked](Self::check). Returns what each group's layers must do.
    pub(super) fn commit(&mut self, Change { pools, histories }: Change) -> Vec<Moves> {
        self.pools = pools;
        self.histories.extend(histories);
        let capacities = self.capacities();
        let each = self.pools.iter_mut().zip(capacities).enumerate();
        each.map(|(group, (pool, capacity))| {
            let tables = self.histories.values_mut().flat_map(|it| &mut it.pages[group].numbers);
            let resize = (capacity != pool.capacity).then(|| pool.resize(capacity, tables));
            Moves { resize, copies: std::mem::take(&mut pool.copies) }
        })
        .collect()
    }

    /// A pool that is full, or three quarters empty, gets an eighth more than it needs. A resize copies
    /// every row, but so does a step of decoding read them, and it is many steps to the next.
    fn capacities(&self) -> Vec<usize> {
        let roomy = |pool: &Pool| pool.used() + pool.used() / 8 + 4;
        let fits = |pool: &Pool| (pool.used()..=4 * roomy(pool)).contains(&pool.capacity);
        let wanted =
            self.pools.iter().map(|pool| if fits(pool) { pool.capacity } else { roomy(pool) });
        match self.config.budget {
            Some(_) if self.unsized_layers > 0 => self.pools.iter().map(Pool::used).collect(),
            Some(budget) if self.bytes_of(wanted.clone()) > budget => {
                let share = (budget - self.bytes()) / self.groups.len();
                let most = |(pool, group): (&Pool, &Group)| pool.used() + share / group.page_bytes;
                let most = self.pools.iter().zip(&self.groups).map(most);
                wanted.zip(most).map(|(wanted, most)| wanted.min(most)).collect()
            }
            _ => wanted.collect(),
        }
    }
}
