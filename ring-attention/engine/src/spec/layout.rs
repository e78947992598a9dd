//! The ways to partition tokens among the ranks.

use std::fmt;

/// Which tokens each rank holds. Each rank holds its own in rising order. Unless they are assigned,
/// no two shards differ in length by more than one. The layout never changes the result beyond rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// Whichever is predicted to be fastest for the lengths, documents, padding and workload. It
    /// never depends on causality, windows, ranges or the strategy, so all of a model's layers get
    /// the same shards.
    #[default]
    Auto,
    /// Each rank holds one run of tokens. This sends least under a window, or with short documents.
    Contiguous,
    /// Each rank holds one run from the front and its mirror image from the back. This evens out
    /// the work under a causal mask.
    Zigzag,
    /// The tokens go to the ranks round-robin. This evens out the work under any mask, but sends
    /// most.
    Striped,
    /// Each rank holds a few runs, which give it an equal share of the work under the mask and are
    /// cut between documents where possible. If there are not as many keys as queries, the keys are
    /// contiguous. Layers with other masks take these shards through
    /// [`Attention::with_mask`](crate::Attention::with_mask).
    Balanced,
    /// Each token is on the rank that [`Sequence::token_ranks`](crate::Sequence::token_ranks) gives it.
    Assigned,
}

impl Layout {
    /// The layouts that `Auto` chooses from, the preferred first. `Striped` is left out because a
    /// layer with a window would then send every key to every rank.
    pub(crate) const AUTO: [Self; 3] = [Self::Contiguous, Self::Zigzag, Self::Balanced];
    #[cfg(test)]
    pub(crate) const FIXED: [Self; 4] =
        [Self::Contiguous, Self::Zigzag, Self::Balanced, Self::Striped];
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
