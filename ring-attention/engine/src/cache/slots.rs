//! A step as ordinary attention. Its keys are the [slots](crate::plan::Places) of its sequences, which
//! are striped over the ranks, and its mask gives each new token those that it sees.

use std::{iter, ops::Range};

use smallvec::SmallVec;

use super::{
    group::{Group, Pages},
    history::History,
    pool::RowCopy,
    tokens::{Draft, Tokens},
};
use crate::{
    error::{Result, collected, require},
    plan::{KeyRun, Partition, Places, Run, Shard},
    spec::{Interval, Pattern, Sequence},
};

/// How the new tokens lie in a step's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Packing {
    /// One sequence after another, in a batch of one.
    Packed,
    /// Each sequence in an entry of its own, padded on the right.
    Padded,
}

/// One sequence of a step.
#[derive(Clone)]
pub(super) struct Member {
    pub(super) tokens: Tokens,
    /// Its length before the step.
    pub(super) start: usize,
    /// Where its first token is in the step's tensors.
    pub(super) entry: usize,
    pub(super) column: usize,
    /// Whether its tokens see nothing, because another pass has them.
    pub(super) is_hidden: bool,
}

/// The sequences of a step, as they are once they have room for its tokens.
pub(super) struct Slots<'a> {
    pub(super) members: &'a [Member],
    pub(super) histories: &'a [&'a History],
    pub(super) packing: Packing,
}

impl Slots<'_> {
    /// The tokens in an entry of the step's tensors.
    fn columns(&self) -> usize {
        self.members.iter().map(|it| it.column + it.tokens.count).max().unwrap_or(0)
    }

    /// The length of the longest sequence before the step.
    pub(super) fn origin(&self) -> usize {
        self.members.iter().map(|member| member.start).max().unwrap_or(0)
    }

    /// The sequences of each entry.
    fn entries(&self) -> impl Iterator<Item = impl Iterator<Item = (&Member, &History)> + Clone> {
        let size = if self.packing == Packing::Packed { self.members.len() } else { 1 };
        let chunks = self.members.chunks(size).zip(self.histories.chunks(size));
        chunks.map(|(members, histories)| members.iter().zip(histories.iter().copied()))
    }

    /// A function from a member to the columns that it has, with its padding.
    fn width(&self) -> impl Fn(&Member) -> usize + Copy {
        let padded = (self.packing == Packing::Padded).then(|| self.columns());
        move |member| padded.unwrap_or(member.tokens.count)
    }

    /// Each token goes to the rank that keeps it. In a padded step that can hold only for the sequences
    /// that are as long as the longest.
    pub(super) fn partition(&self, ranks: usize) -> Partition {
        if self.packing == Packing::Padded || ranks == 1 {
            return Partition::striped(self.columns(), ranks, self.origin() % ranks);
        }
        let mut runs = vec![Vec::new(); ranks];
        for (&Member { start, column, ref tokens, .. }, history) in self.entries().flatten() {
            for (at, draft) in (column..column + tokens.count).zip(&history.drafts) {
                runs[draft.position % ranks].push(Run::strided(at, at + 1, 1, 1));
            }
            let count = tokens.count.saturating_sub(history.drafts.len());
            for first in 0..count.min(ranks) {
                runs[(start + first) % ranks].push(Run::strided(
                    column + first,
                    column + count,
                    1,
                    ranks,
                ));
            }
        }
        Partition::given(runs.into_iter().map(Shard::from_iter).collect())
    }

    /// The mask of the `number`th group of layers.
    pub(super) fn sequence(&self, number: usize, group: &Group) -> Result<Sequence> {
        let (pages, limit) = (self.longest_table(number), Sequence::MAX_TOKENS);
        let keys = pages.saturating_mul(group.page_tokens());
        require!(keys <= limit, "the step attends to {keys} keys, past the limit of {limit}");
        let width = self.width();
        let pattern = |members| {
            Pattern::ranges(with_bases(members, number, group).flat_map(
                |(member, history, base)| {
                    let seen =
                        move |token| seen(member, history, &history.pages[number], group, token);
                    let shift = move |slots: Range<usize>| base + slots.start..base + slots.end;
                    (0..width(member)).map(move |token| seen(token).into_iter().map(shift))
                },
            ))
        };
        let patterns = self.entries().map(pattern).collect::<Result<_>>()?;
        Ok(Sequence::new(keys).queries(self.columns()).patterns(patterns))
    }

    pub(super) fn places(&self, number: usize, group: &Group) -> Result<Places> {
        let (mut queries, mut keys, mut longest) = (Vec::new(), Vec::new(), 0);
        let (columns, width) = (self.columns(), self.width());
        for members in self.entries() {
            let (mut positions, mut runs) = (collected(columns, iter::empty())?, Vec::new());
            for (member, history, base) in with_bases(members, number, group) {
                let (pages, drafts) = (&history.pages[number], &history.drafts);
                let position =
                    |token: usize| drafts.get(token).map_or(member.start + token, |it| it.position);
                positions.extend((0..width(member)).map(|token| position(token) as u32));
                longest = drafts
                    .iter()
                    .map(|it| it.position + 1)
                    .fold(longest.max(history.length), usize::max);

                let run =
                    |place, position| KeyRun { slot: base + group.slot(pages, place), position };
                runs.push(KeyRun { slot: base, position: 0 });
                if pages.dropped > 0 {
                    let recent = (group.first_pages() + pages.dropped) * group.page_tokens();
                    runs.push(run(recent, recent));
                }
                runs.extend(drafts.iter().map(|draft| run(draft.place, draft.position)));
            }
            runs.sort_by_key(|run| run.slot);
            queries.push(positions);
            keys.push(runs);
        }
        let starts = self.members.iter().map(|member| member.column).collect();
        Ok(Places { queries, keys, longest, starts })
    }

    fn longest_table(&self, number: usize) -> usize {
        let len = |(_, history): (_, &History)| history.pages[number].numbers.len();
        self.entries().map(|members| members.map(len).sum()).max().unwrap_or(0)
    }

    /// The page table of each entry. They have one length, so that they cover every slot.
    pub(super) fn tables(&self, number: usize) -> Result<Vec<Vec<u32>>> {
        let len = self.longest_table(number);
        let tables = self.entries().map(|members| {
            let own = members.flat_map(|(_, history)| &history.pages[number].numbers);
            collected(len, own.copied().chain(iter::repeat(0)).take(len))
        });
        tables.collect()
    }

    /// For each entry, where in the pool this rank's new rows go. It has the columns `own`.
    pub(super) fn writes(&self, number: usize, group: &Group, own: &Shard) -> Vec<Vec<RowCopy>> {
        let mut writes = vec![Vec::new(); self.entries().count()];
        for (member, history) in self.entries().flatten() {
            let mut from = own.rows(Interval::new(0, member.column)).len();
            let drafts = history.drafts.iter().map(|draft| draft.place..draft.place + 1);
            for places in iter::once(member.start..history.length).chain(drafts) {
                for run in group.rows(&history.pages[number], places) {
                    writes[member.entry].push(RowCopy { from, to: run.start, rows: run.len() });
                    from += run.len();
                }
            }
        }
        writes
    }
}

/// Gives each of an entry's `members` the slot at which its pages start.
fn with_bases<'a>(
    members: impl Iterator<Item = (&'a Member, &'a History)>,
    number: usize,
    group: &Group,
) -> impl Iterator<Item = (&'a Member, &'a History, usize)> {
    members.scan(0, move |base, (member, history)| {
        let slots = history.pages[number].numbers.len() * group.page_tokens();
        Some((member, history, std::mem::replace(base, *base + slots)))
    })
}

/// The slots among its own `pages` that a member's `token` sees. Padding sees none.
fn seen(
    Member { tokens, start, is_hidden, .. }: &Member,
    History { drafts, .. }: &History,
    pages: &Pages,
    group: &Group,
    token: usize,
) -> SmallVec<[Range<usize>; 2]> {
    let slots = |positions| group.slots(pages, positions);
    if token >= tokens.count || *is_hidden {
        return SmallVec::new();
    }
    let Some(&Draft { position, .. }) = drafts.get(token) else {
        return group.seen(start + token, start + tokens.seen_by(token)).map(slots).into();
    };
    let in_window = group.seen(position, position + 1);
    let ancestors = Draft::path(drafts, token)
        .filter(|draft| in_window.iter().any(|seen| seen.contains(&draft.position)))
        .map(|draft| draft.place..draft.place + 1);
    group.seen(position, *start).into_iter().chain(ancestors).map(slots).collect()
}
