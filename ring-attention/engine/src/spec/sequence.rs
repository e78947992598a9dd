//! The user's description of a sequence and its mask.

use std::ops::Range;

use super::{
    interval::MAX_TOKENS, layout::Layout, pattern::Pattern, strategy::Strategy, workload::Workload,
};

/// The tokens of a job, which keys each query sees, and how the tokens are split.
///
/// Every rank describes the whole sequence, in global positions. Query `i` sits at key position
/// `i + keys - queries`, so that the last query meets the last key, as in FlashAttention. A key is
/// visible if every option that is given allows it. A query that sees no key has output 0 and a
/// log-sum-exp of -inf.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Sequence {
    pub(crate) queries: usize,
    pub(crate) keys: usize,
    pub(crate) causal: bool,
    pub(crate) window_left: Option<usize>,
    pub(crate) window_right: Option<usize>,
    pub(crate) first_tokens: usize,
    pub(crate) prefix: usize,
    pub(crate) chunks: Option<usize>,
    pub(crate) bidirectional: Option<Vec<Vec<Range<usize>>>>,
    pub(crate) cu_seqlens: Option<Vec<Vec<usize>>>,
    /// Whether `cu_seqlens` was made from position ids.
    pub(crate) has_position_ids: bool,
    pub(crate) cu_seqlens_k: Option<Vec<usize>>,
    pub(crate) key_lengths: Option<Vec<usize>>,
    pub(crate) left_padding: Option<Vec<usize>>,
    pub(crate) query_offset: Option<Vec<i64>>,
    pub(crate) key_ranges: Option<Vec<Vec<Range<usize>>>>,
    pub(crate) patterns: Option<Vec<Pattern>>,
    pub(crate) layout: Layout,
    pub(crate) token_ranks: Option<Vec<usize>>,
    pub(crate) strategy: Strategy,
    pub(crate) workload: Option<Workload>,
}

/// The value for a batch `entry`, of an option that has one for all entries or one for each.
pub(crate) fn of_entry<T>(values: &Option<Vec<T>>, entry: usize) -> Option<&T> {
    values.as_ref().and_then(|values| values.get(entry).or(values.first()))
}

impl Sequence {
    /// The most queries, and the most keys.
    pub const MAX_TOKENS: usize = MAX_TOKENS;

    /// `tokens` keys and as many queries, each of which sees every key.
    pub fn new(tokens: usize) -> Self {
        Self { queries: tokens, keys: tokens, ..Self::default() }
    }

    /// Sets the number of queries, where it differs from the number of keys.
    pub fn queries(mut self, queries: usize) -> Self {
        self.queries = queries;
        self
    }

    /// Hides the keys after a query's position.
    pub fn causal(mut self) -> Self {
        self.causal = true;
        self
    }

    /// Hides the keys more than `distance` positions from a query, on either side. A causal query
    /// then sees `distance + 1` keys, its own included.
    pub fn window(self, distance: usize) -> Self {
        self.window_left(distance).window_right(distance)
    }

    /// Hides the keys more than `distance` positions before a query.
    pub fn window_left(mut self, distance: usize) -> Self {
        self.window_left = Some(distance);
        self
    }

    /// Hides the keys more than `distance` positions after a query.
    pub fn window_right(mut self, distance: usize) -> Self {
        self.window_right = Some(distance);
        self
    }

    /// Keeps the first `count` keys of each document visible, however far behind a window or a
    /// [chunk](Self::chunks) has left them. Padding does not count.
    pub fn first_tokens(mut self, count: usize) -> Self {
        self.first_tokens = count;
        self
    }

    /// Cuts each document into chunks of `size`, from its first key that is not padding. A query sees
    /// its own chunk only.
    pub fn chunks(mut self, size: usize) -> Self {
        self.chunks = Some(size);
        self
    }

    /// Causal, except that the first `count` tokens of each document all see each other. Padding does
    /// not count. For prefixes of different lengths, use [`bidirectional`](Self::bidirectional).
    pub fn prefix_lm(mut self, count: usize) -> Self {
        self.prefix = count;
        self.causal()
    }

    /// Causal, except that the tokens of each span all see each other, as those of an image may. There
    /// is one list of rising spans for all batch entries, or one for each.
    pub fn bidirectional(mut self, spans: Vec<Vec<Range<usize>>>) -> Self {
        self.bidirectional = Some(spans);
        self.causal()
    }

    /// Packs documents, given their boundaries: `[0, 3, 10]` makes two, of 3 and 7 tokens.
    ///
    /// A query sees its own document only, and within each the last query meets the last key.
    /// Tokens outside the first and last boundary belong to none.
    pub fn documents(self, cu_seqlens: impl Into<Vec<usize>>) -> Self {
        self.documents_in_each(vec![cu_seqlens.into()])
    }

    /// Packs other [documents](Self::documents) in each batch entry.
    pub fn documents_in_each(mut self, cu_seqlens: Vec<Vec<usize>>) -> Self {
        (self.cu_seqlens, self.has_position_ids) = (Some(cu_seqlens), false);
        self
    }

    /// Packs [documents](Self::documents) as `transformers` does: one starts wherever an id is not the
    /// one before it plus 1. There is one row of ids for all batch entries, or one for each.
    pub fn position_ids(self, rows: impl IntoIterator<Item = impl AsRef<[i64]>>) -> Self {
        let boundaries = |ids: &[i64]| {
            let starts = (1..ids.len()).filter(|&at| ids[at - 1].checked_add(1) != Some(ids[at]));
            [0].into_iter().chain(starts).chain([ids.len()]).collect()
        };
        let each = rows.into_iter().map(|ids| boundaries(ids.as_ref())).collect();
        Self { has_position_ids: true, ..self.documents_in_each(each) }
    }

    /// The boundaries of the [documents](Self::documents) among the keys, if they differ.
    pub fn key_documents(mut self, cu_seqlens_k: impl Into<Vec<usize>>) -> Self {
        self.cu_seqlens_k = Some(cu_seqlens_k.into());
        self
    }

    /// For each batch entry, how many keys are real. The rest are padding, and may hold anything.
    pub fn key_lengths(mut self, key_lengths: impl Into<Vec<usize>>) -> Self {
        self.key_lengths = Some(key_lengths.into());
        self
    }

    /// For each batch entry, how many keys at its start are padding. They may hold anything. With
    /// [`key_lengths`](Self::key_lengths), those still count from key 0.
    pub fn left_padding(mut self, counts: impl Into<Vec<usize>>) -> Self {
        self.left_padding = Some(counts.into());
        self
    }

    /// For each batch entry, the key position of its first query. It cannot be combined with
    /// documents.
    pub fn query_offset(mut self, query_offset: impl Into<Vec<i64>>) -> Self {
        self.query_offset = Some(query_offset.into());
        self
    }

    /// The one range of keys that each query may see: one list for all batch entries, or one for each.
    pub fn key_ranges(mut self, key_ranges: Vec<Vec<Range<usize>>>) -> Self {
        self.key_ranges = Some(key_ranges);
        self
    }

    /// Hides the pairs that are not in `pattern`.
    pub fn pattern(self, pattern: Pattern) -> Self {
        self.patterns(vec![pattern])
    }

    /// The same, with a pattern for each batch entry.
    pub fn patterns(mut self, patterns: Vec<Pattern>) -> Self {
        self.patterns = Some(patterns);
        self
    }

    /// Assigns each token to a rank, which makes the layout [`Layout::Assigned`]. Shards may have any
    /// lengths. There must be as many queries as keys.
    pub fn token_ranks(mut self, ranks: impl Into<Vec<usize>>) -> Self {
        self.token_ranks = Some(ranks.into());
        self.layout(Layout::Assigned)
    }

    /// Which tokens each rank holds. The default is [`Layout::Auto`].
    pub fn layout(mut self, layout: Layout) -> Self {
        self.layout = layout;
        self
    }

    /// What travels between the ranks. The default is [`Strategy::Auto`].
    pub fn strategy(mut self, strategy: Strategy) -> Self {
        self.strategy = strategy;
        self
    }

    /// The calls to expect, so that [`Layout::Auto`] can choose for them: the layout is fixed
    /// before any tensor is seen. Calls of other shapes still work. The default is a single head of
    /// 64.
    pub fn workload(mut self, workload: Workload) -> Self {
        self.workload = Some(workload);
        self
    }
}
