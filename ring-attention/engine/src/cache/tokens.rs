//! What a step adds to one sequence.

use std::{fmt, ops::Range};

use crate::error::{Result, require};

/// A sequence of a [`Cache`](crate::Cache). They are numbered from 0 as they are made, alike on every
/// rank, and no number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub u64);

impl SequenceId {
    /// The entries of the batch are sequences too, numbered from the far end.
    pub(crate) fn of_entry(entry: usize) -> Self {
        Self(!(entry as u64))
    }

    pub(super) fn entry(self) -> Option<usize> {
        u32::try_from(!self.0).ok().map(|entry| entry as usize)
    }
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.entry() {
            Some(entry) => write!(f, "entry {entry}"),
            None => write!(f, "sequence {}", self.0),
        }
    }
}

/// The new tokens of one sequence, in a [step](crate::Cache::step). A pair of a sequence and a count
/// converts to this.
#[derive(Clone, Debug, Hash)]
#[must_use]
pub struct Tokens {
    pub(super) sequence: SequenceId,
    pub(super) count: usize,
    spans: Vec<Range<usize>>,
    /// Of each token, if they are drafts.
    pub(super) parents: Option<Vec<Option<usize>>>,
}

impl From<(SequenceId, usize)> for Tokens {
    fn from((sequence, count): (SequenceId, usize)) -> Self {
        Self::new(sequence, count)
    }
}

impl Tokens {
    /// The most drafts in a tree.
    pub const MAX_DRAFTS: usize = 4096;

    /// So many tokens, each of which sees itself and all that come before.
    pub fn new(sequence: SequenceId, count: usize) -> Self {
        Self { sequence, count, spans: Vec::new(), parents: None }
    }

    /// A tree of drafts, given the parent of each: an earlier draft, or `None` for the end of the
    /// sequence. A draft sees the sequence, its ancestors and itself, and its position follows its
    /// parent's. None joins the sequence until a branch is [kept](crate::Cache::keep).
    pub fn tree(sequence: SequenceId, parents: impl IntoIterator<Item = Option<usize>>) -> Self {
        let parents: Vec<_> = parents.into_iter().take(Self::MAX_DRAFTS + 1).collect();
        Self { count: parents.len(), parents: Some(parents), ..Self::new(sequence, 0) }
    }

    /// The tokens of each span all see each other, as those of an image may. Spans rise, and count from
    /// the first new token.
    pub fn bidirectional(mut self, spans: impl IntoIterator<Item = Range<usize>>) -> Self {
        self.spans = spans.into_iter().collect();
        self
    }

    /// Of new tokens that are not drafts, how many the `token`th sees, a window aside.
    pub(super) fn seen_by(&self, token: usize) -> usize {
        let span = self.spans.get(self.spans.partition_point(|span| span.end <= token));
        span.filter(|span| span.start <= token).map_or(token + 1, |span| span.end)
    }

    /// Whether the token after the `token`th continues it, and is hidden from it.
    pub(super) fn predicts_next(&self, token: usize) -> bool {
        token + 1 < self.count
            && self.seen_by(token) == token + 1
            && self.parents.as_ref().is_none_or(|parents| parents[token + 1] == Some(token))
    }

    pub(super) fn check(&self) -> Result<()> {
        let (Self { sequence, count, spans, .. }, mut end) = (self, 0);
        for span in spans {
            require!(
                end <= span.start && span.start <= span.end && span.end <= *count,
                "{sequence} has the bidirectional span {span:?}, but spans must rise, not overlap, \
                 and lie within its {count} new tokens"
            );
            end = span.end;
        }
        let Some(parents) = &self.parents else { return Ok(()) };
        let limit = Self::MAX_DRAFTS;
        require!(*count <= limit, "{sequence} has more drafts than the limit of {limit}");
        require!(spans.is_empty(), "{sequence} has both drafts and bidirectional spans");
        for (draft, parent) in parents.iter().enumerate() {
            let Some(parent) = *parent else { continue };
            require!(
                parent < draft,
                "draft {draft} of {sequence} follows draft {parent}, which is not an earlier one"
            );
        }
        Ok(())
    }
}

/// One token of a tree.
#[derive(Clone, Copy, Debug)]
pub(super) struct Draft {
    pub(super) parent: Option<usize>,
    pub(super) position: usize,
    /// The position whose row it takes for now. That is on the rank of its own, so no row changes ranks
    /// when a branch is kept.
    pub(super) place: usize,
}

impl Draft {
    /// Those with these `parents`, after a sequence of this `length`.
    pub(super) fn all(parents: &[Option<usize>], length: usize, ranks: usize) -> Vec<Self> {
        let mut free: Vec<_> = (length..length + ranks.min(parents.len())).collect();
        let mut drafts: Vec<Self> = Vec::with_capacity(parents.len());
        for &parent in parents {
            let position = parent.map_or(length, |parent| drafts[parent].position + 1);
            let free = &mut free[(position - length) % ranks];
            drafts.push(Self { parent, position, place: std::mem::replace(free, *free + ranks) });
        }
        drafts
    }

    /// The draft `last`, and then its ancestors.
    pub(super) fn path(drafts: &[Self], last: usize) -> impl Iterator<Item = Self> + Clone {
        std::iter::successors(Some(drafts[last]), |draft| Some(drafts[draft.parent?]))
    }
}
