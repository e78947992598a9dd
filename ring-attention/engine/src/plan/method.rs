//! A strategy once its Ulysses degree is chosen, and the heads that each rank then computes.

use std::{fmt, ops::Range};

use super::partition::Lengths;
use crate::spec::{Dimensions, Strategy};

/// A strategy with nothing left to choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Method {
    pub(crate) strategy: Strategy,
    /// The size of a Ulysses group: the neighbouring ranks whose all-to-all gives each of them all
    /// their tokens for some of the heads. It divides the rank count, and is 1 if there is no
    /// all-to-all.
    pub(crate) ulysses: usize,
}

impl Method {
    /// How many steps make a stage, in a ring of `groups` Ulysses groups. The K/V blocks of a stage
    /// arrive together.
    pub(crate) fn steps_per_stage(self, groups: usize) -> usize {
        if self.strategy == Strategy::AllGather { (groups - 1).max(1) } else { 1 }
    }

    /// The heads that a member of a Ulysses group computes.
    ///
    /// Members get whole K/V heads while there are enough. Otherwise several share one, and divide
    /// its query heads; where those run out too, a member gets nothing.
    pub(crate) fn share(self, dims: &Dimensions, member: usize) -> HeadShare {
        let part = |count: usize, parts: usize, index: usize| {
            let bound =
                |index: usize| (count as u64 * index as u64).div_ceil(parts as u64) as usize;
            bound(index)..bound(index + 1)
        };
        let (members, heads_per_kv) = (self.ulysses, dims.heads_per_kv());
        if members <= dims.kv_heads {
            let kv_heads = part(dims.kv_heads, members, member);
            return HeadShare {
                heads: kv_heads.start * heads_per_kv..kv_heads.end * heads_per_kv,
                kv_heads,
            };
        }
        let kv_head = (member as u64 * dims.kv_heads as u64 / members as u64) as usize;
        let sharers = part(members, dims.kv_heads, kv_head);
        let own = part(heads_per_kv, sharers.len(), member - sharers.start);
        HeadShare {
            kv_heads: kv_head..kv_head + usize::from(!own.is_empty()),
            heads: kv_head * heads_per_kv + own.start..kv_head * heads_per_kv + own.end,
        }
    }

    /// Whether several members have the same K/V head, so that their gradients for it add up.
    pub(crate) fn shares_keys(self, dims: &Dimensions) -> bool {
        self.ulysses > dims.kv_heads
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.strategy {
            Strategy::Hybrid => write!(f, "hybrid in groups of {}", self.ulysses),
            strategy => strategy.fmt(f),
        }
    }
}

/// Query heads, and the K/V heads that they use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HeadShare {
    pub(crate) heads: Range<usize>,
    pub(crate) kv_heads: Range<usize>,
}

impl HeadShare {
    /// The sizes of a call on these heads and the given numbers of tokens. A share with no heads
    /// becomes an empty batch.
    pub(crate) fn dims(
        &self,
        whole: &Dimensions,
        Lengths { queries, keys }: Lengths,
    ) -> Dimensions {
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
        for (kv_heads, heads_per_kv) in
            (1..9).flat_map(|kv_heads| (1..6).map(move |n| (kv_heads, n)))
        {
            let kv = [1, kv_heads, 0, 1];
            let dims = Dimensions::new([1, kv_heads * heads_per_kv, 0, 1], kv, kv).unwrap();
            for ulysses in 1..50 {
                let method = Method { strategy: Strategy::Ulysses, ulysses };
                let shares: Vec<_> =
                    (0..ulysses).map(|member| method.share(&dims, member)).collect();
                let heads = shares.iter().flat_map(|share| share.heads.clone());
                assert!(heads.eq(0..dims.heads), "{shares:?}");
                for HeadShare { heads, kv_heads } in shares {
                    let mut used: Vec<_> = heads.map(|head| head / heads_per_kv).collect();
                    used.dedup();
                    assert!(kv_heads.eq(used));
                }
            }
        }
    }
}
