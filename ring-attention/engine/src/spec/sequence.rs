//! The user's description of a sequence and its mask.

use std::ops::Range;

use super::{layout::Layout, strategy::Strategy, workload::Workload};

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
    pub(crate) cu_seqlens: Option<Vec<usize>>,
    pub(crate) cu_seqlens_k: Option<Vec<usize>>,
    pub(crate) key_lengths: Option<Vec<usize>>,
    pub(crate) query_offset: Option<Vec<i64>>,
    pub(crate) key_ranges: Option<Vec<Vec<Range<usize>>>>,
    pub(crate) layout: Layout,
    pub(crate) strategy: Strategy,
    pub(crate) workload: Option<Workload>,
}

impl Sequence {
    /// The most queries, and the most keys.
    pub const MAX_TOKENS: usize = 1 << 28;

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

    /// Packs documents, given their boundaries: `[0, 3, 10]` makes two, of 3 and 7 tokens.
    ///
    /// A query sees its own document only, and within each the last query meets the last key.
    /// Tokens outside the first and last boundary belong to none.
    pub fn documents(mut self, cu_seqlens: impl Into<Vec<usize>>) -> Self {
        self.cu_seqlens = Some(cu_seqlens.into());
        self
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

    /// For each batch entry, the key position of its first query. It cannot be combined with
    /// documents.
    pub fn query_offset(mut self, query_offset: impl Into<Vec<i64>>) -> Self {
        self.query_offset = Some(query_offset.into());
        self
    }

    /// The keys that each query may see: one list for all batch entries, or one for each.
    pub fn key_ranges(mut self, key_ranges: Vec<Vec<Range<usize>>>) -> Self {
        self.key_ranges = Some(key_ranges);
        self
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
