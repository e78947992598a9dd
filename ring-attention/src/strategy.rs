//! The ways in which queries and keys meet.

use std::{fmt, ops::Range};

use crate::Dimensions;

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
    /// The ranks trade tokens for heads: each computes the whole sequence for some of the heads.
    Ulysses,
    /// Ulysses within teams of neighbouring ranks, and a ring between the teams. The size of a team
    /// divides the rank count, and is the one predicted to be fastest.
    Hybrid,
    /// Keys and values stay. The queries go to every rank and the partial results merge on their
    /// way back, in log₂(ranks) rounds each. For a few queries and many keys; it has no gradients.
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

/// A strategy with nothing left to choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Method {
    pub(crate) strategy: Strategy,
    /// How many neighbouring ranks trade tokens for heads. It divides the rank count.
    pub(crate) team: usize,
}

impl Method {
    /// How many steps' blocks arrive together, among so many teams.
    pub(crate) fn steps_per_turn(self, teams: usize) -> usize {
        if self.strategy == Strategy::AllGather { (teams - 1).max(1) } else { 1 }
    }

    /// The heads that a member of a team computes.
    ///
    /// Members get whole K/V heads while there are enough. Otherwise several share one, and divide its
    /// query heads; where those run out too, a member gets nothing.
    pub(crate) fn share(self, dims: &Dimensions, member: usize) -> Share {
        let part = |count: usize, parts: usize, index: usize| {
            let bound =
                |index: usize| (count as u64 * index as u64).div_ceil(parts as u64) as usize;
            bound(index)..bound(index + 1)
        };
        let (team, group) = (self.team, dims.group());
        if team <= dims.kv_heads {
            let kv_heads = part(dims.kv_heads, team, member);
            return Share { heads: kv_heads.start * group..kv_heads.end * group, kv_heads };
        }
        let kv_head = (member as u64 * dims.kv_heads as u64 / team as u64) as usize;
        let sharers = part(team, dims.kv_heads, kv_head);
        let own = part(group, sharers.len(), member - sharers.start);
        Share {
            kv_heads: kv_head..kv_head + usize::from(!own.is_empty()),
            heads: kv_head * group + own.start..kv_head * group + own.end,
        }
    }

    /// Whether several members have the same K/V head, so that their gradients for it add up.
    pub(crate) fn shares_keys(self, dims: &Dimensions) -> bool {
        self.team > dims.kv_heads
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.strategy {
            Strategy::Hybrid => write!(f, "hybrid in teams of {}", self.team),
            strategy => strategy.fmt(f),
        }
    }
}

/// Query heads, and the K/V heads that they use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub(crate) heads: Range<usize>,
    pub(crate) kv_heads: Range<usize>,
}

impl Share {
    /// The sizes of its work on so many tokens. With no heads, that is an empty batch.
    pub(crate) fn dims(&self, whole: &Dimensions, [queries, keys]: [usize; 2]) -> Dimensions {
        let batch = if self.heads.is_empty() { 0 } else { whole.batch };
        let (heads, kv_heads) = (self.heads.len().max(1), self.kv_heads.len().max(1));
        Dimensions { batch, heads, kv_heads, queries, keys, ..*whole }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_head_goes_to_one_member_with_its_keys() {
        for (kv_heads, group) in (1..9).flat_map(|kv_heads| (1..6).map(move |n| (kv_heads, n))) {
            let kv = [1, kv_heads, 0, 1];
            let dims = Dimensions::new([1, kv_heads * group, 0, 1], kv, kv).unwrap();
            for team in 1..50 {
                let method = Method { strategy: Strategy::Ulysses, team };
                let shares: Vec<_> = (0..team).map(|member| method.share(&dims, member)).collect();
                let heads = shares.iter().flat_map(|share| share.heads.clone());
                assert!(heads.eq(0..dims.heads), "{shares:?}");
                for Share { heads, kv_heads } in shares {
                    let mut used: Vec<_> = heads.map(|head| head / group).collect();
                    used.dedup();
                    assert!(kv_heads.eq(used));
                }
            }
        }
    }
}
