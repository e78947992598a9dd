//! The ways in which queries and keys meet.

use std::fmt;

/// What travels between the ranks. The strategy never changes the result beyond rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// Whichever of the others is predicted to be fastest for the call's shapes.
    #[default]
    Auto,
    /// Keys and values go round the ranks, a shard at a time. Needs least memory.
    Ring,
    /// Each rank fetches all the keys and values that it sees, in one step.
    AllGather,
    /// An all-to-all gives each rank the whole sequence for some of the heads.
    Ulysses,
    /// Ulysses within groups of neighbouring ranks, and a ring between the groups. The size of a
    /// group divides the rank count, and is the one predicted to be fastest.
    Hybrid,
    /// Keys and values stay where they are. The queries go to every rank, and their running softmax
    /// states merge on the way back, in log₂(ranks) rounds each way. This suits a few queries
    /// against many keys, and has no gradients.
    PassQ,
}

impl Strategy {
    /// The strategies that `Auto` chooses from, the preferred first.
    pub(crate) const FIXED: [Self; 5] =
        [Self::Ring, Self::AllGather, Self::Hybrid, Self::Ulysses, Self::PassQ];
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Ring => "ring",
            Self::AllGather => "all-gather",
            Self::Ulysses => "ulysses",
            Self::Hybrid => "hybrid",
            Self::PassQ => "pass-q",
        })
    }
}
