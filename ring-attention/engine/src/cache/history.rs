//! What the cache knows of one sequence.

use std::hash::{Hash, Hasher};

use twox_hash::XxHash64;

use super::{
    group::{Group, Pages},
    pool::{Pool, RowCopy},
    tokens::{Draft, SequenceId, Tokens},
};
use crate::error::{Result, require};

#[derive(Clone, Debug)]
pub(super) struct History {
    /// With any tokens that a window has dropped, and without the drafts.
    pub(super) length: usize,
    /// Those of its latest step, until a branch is kept or they are dropped.
    pub(super) drafts: Vec<Draft>,
    /// For each group of layers.
    pub(super) pages: Vec<Pages>,
    /// A hash of all that has been done to it and to those that it was forked from. Ranks compare it,
    /// because two sequences of one length need not be the same.
    pub(super) lineage: u64,
}

impl History {
    pub(super) fn new(groups: usize) -> Self {
        Self { length: 0, drafts: Vec::new(), pages: vec![Pages::default(); groups], lineage: 0 }
    }

    pub(super) fn record(&mut self, event: impl Hash) {
        let mut hasher = XxHash64::with_seed(self.lineage);
        event.hash(&mut hasher);
        self.lineage = hasher.finish();
    }

    fn each<'a>(
        &'a mut self,
        groups: &'a [Group],
        pools: &'a mut [Pool],
    ) -> impl Iterator<Item = (&'a Group, &'a mut Pages, &'a mut Pool)> {
        let all = groups.iter().zip(&mut self.pages).zip(pools);
        all.map(|((group, pages), pool)| (group, pages, pool))
    }

    /// Drops what no query from `position` on sees.
    pub(super) fn forget(&mut self, position: usize, groups: &[Group], pools: &mut [Pool]) {
        self.each(groups, pools)
            .for_each(|(group, pages, pool)| group.forget(pages, position, pool));
    }

    /// Gives it room of its own for some `tokens`.
    pub(super) fn extend(&mut self, tokens: &Tokens, groups: &[Group], pools: &mut [Pool]) {
        let start = self.length;
        match &tokens.parents {
            Some(parents) => self.drafts = Draft::all(parents, start, groups[0].ranks),
            None => self.length += tokens.count,
        }
        let end = self.drafts.iter().map(|draft| draft.place + 1).fold(self.length, usize::max);
        for (group, pages, pool) in self.each(groups, pools) {
            group.unshare(pages, start, pool);
            group.resize(pages, end, pool);
        }
        self.record(tokens);
    }

    /// Refuses a `length` that it cannot be cut to, if all layers have its first `stored` tokens.
    pub(super) fn check_cut(
        &self,
        id: SequenceId,
        length: usize,
        stored: usize,
        groups: &[Group],
    ) -> Result<()> {
        require!(
            length <= stored,
            "{id} cannot be truncated to {length} tokens: all layers have only {stored}"
        );
        for (group, pages) in groups.iter().zip(&self.pages) {
            require!(
                group.can_resume(pages, length),
                "{id} cannot be truncated to {length} tokens: the window has dropped the keys before \
                 {}. A larger rollback keeps more",
                pages.kept
            );
        }
        Ok(())
    }

    /// Drops its drafts, and its tokens from `length` on.
    pub(super) fn cut(&mut self, length: usize, groups: &[Group], pools: &mut [Pool]) {
        self.each(groups, pools).for_each(|(group, pages, pool)| group.resize(pages, length, pool));
        self.drafts = Vec::new();
        if std::mem::replace(&mut self.length, length) != length {
            self.record(length);
        }
    }

    /// Makes the drafts on the path to `last` its next tokens, and drops the rest.
    pub(super) fn keep(&mut self, last: usize, groups: &[Group], pools: &mut [Pool]) {
        let (drafts, start) = (std::mem::take(&mut self.drafts), self.length);
        let (path, end) = (Draft::path(&drafts, last), drafts[last].position + 1);
        let is_in_place = path.clone().all(|draft| draft.place == draft.position);
        for (group, pages, pool) in self.each(groups, pools) {
            let row = |pages: &Pages, at: usize| Some(group.rows(pages, at..at + 1).next()?.start);
            let sources: Vec<_> = path.clone().map(|draft| row(pages, draft.place)).collect();
            group.resize(pages, end, pool);
            if is_in_place {
                continue;
            }
            group.unshare(pages, start, pool);
            let targets = path.clone().map(|draft| row(pages, draft.position));
            let copy = |(from, to): (Option<_>, Option<_>)| {
                Some(RowCopy { from: from?, to: to?, rows: 1 })
            };
            pool.copies.extend(sources.into_iter().zip(targets).filter_map(copy));
        }
        self.length = end;
        self.record((last, end));
    }
}
