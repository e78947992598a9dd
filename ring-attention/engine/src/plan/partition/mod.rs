//! Which tokens each rank holds.

mod balanced;
mod shard;

use std::{ops::Range, sync::Arc};

use crate::{
    error::{Error, Result, require},
    spec::{Global, Interval, IntervalSet, Layout, Mask, Union, fingerprint},
};

pub(crate) use shard::{Run, Shard};

/// How the queries are partitioned, and how the keys are.
#[derive(Clone, Debug)]
pub(crate) struct Partitions {
    pub(crate) queries: Partition,
    pub(crate) keys: Partition,
}

/// A number of queries, and one of keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lengths {
    pub(crate) queries: usize,
    pub(crate) keys: usize,
}

impl Partitions {
    pub(crate) fn new(layout: Layout, mask: &Mask, ranks: usize) -> Result<Self> {
        let rule = match layout {
            Layout::Auto | Layout::Contiguous => Rule::Contiguous,
            Layout::Zigzag => Rule::Zigzag,
            Layout::Striped => Rule::Striped { lead: 0 },
            Layout::Balanced => Rule::Listed(balanced::partition(mask, ranks).into()),
            Layout::Assigned => Rule::Listed(assigned(mask, ranks)?),
        };
        let of_keys = match &rule {
            Rule::Listed(_) if mask.keys() != mask.queries() => Rule::Contiguous,
            rule => rule.clone(),
        };
        Ok(Self {
            queries: Partition { tokens: mask.queries(), ranks, rule },
            keys: Partition { tokens: mask.keys(), ranks, rule: of_keys },
        })
    }

    pub(crate) fn ranks(&self) -> usize {
        self.queries.ranks
    }

    /// The tokens of all ranks together.
    pub(crate) fn lengths(&self) -> Lengths {
        Lengths { queries: self.queries.tokens, keys: self.keys.tokens }
    }

    /// The tokens of one rank.
    pub(crate) fn lengths_of(&self, rank: usize) -> Lengths {
        Lengths { queries: self.queries.shard(rank).len(), keys: self.keys.shard(rank).len() }
    }
}

/// Each rank's tokens, as the user has assigned them.
fn assigned(mask: &Mask, ranks: usize) -> Result<Arc<[IntervalSet<Global>]>> {
    let missing = || Error::InvalidInput("the assigned layout needs token_ranks".into());
    let owners = mask.token_ranks().ok_or_else(missing)?;
    let (given, queries, keys) = (owners.len(), mask.queries(), mask.keys());
    require!(
        (given, given) == (queries, keys),
        "token_ranks has {given} tokens, but there are {queries} queries and {keys} keys"
    );
    let mut shards: Vec<Union<Global>> = (0..ranks).map(|_| Union::default()).collect();
    for (token, &rank) in owners.iter().enumerate() {
        require!(rank < ranks, "token_ranks[{token}] is {rank}, but there are {ranks} ranks");
        shards[rank].add_range(Interval::new(token, token + 1));
    }
    Ok(shards.into_iter().map(|shard| shard.into_runs(0).into_iter().collect()).collect())
}

/// Some tokens, divided among some ranks.
#[derive(Clone, Debug)]
pub(crate) struct Partition {
    pub(crate) tokens: usize,
    pub(crate) ranks: usize,
    rule: Rule,
}

#[derive(Clone, Debug)]
enum Rule {
    Contiguous,
    Zigzag,
    /// Rank `lead` holds the first token.
    Striped {
        lead: usize,
    },
    /// Each rank's tokens, as the balanced layout or the user has chosen them.
    Listed(Arc<[IntervalSet<Global>]>),
    /// Each rank's shard of a packed step's new tokens.
    Given(Arc<[Shard]>),
}

impl Partition {
    /// Partitions the `tokens` round-robin, starting with rank `lead`. If that is not 0, only single
    /// ranks have a shard, and [`group_shard`](Self::group_shard) must not be asked for a larger
    /// group.
    pub(crate) fn striped(tokens: usize, ranks: usize, lead: usize) -> Self {
        Self { tokens, ranks, rule: Rule::Striped { lead } }
    }

    /// One shard for each rank. It suits only queries, and only single ranks have a shard.
    pub(crate) fn given(shards: Arc<[Shard]>) -> Self {
        let tokens = shards.iter().map(Shard::len).sum();
        Self { tokens, ranks: shards.len(), rule: Rule::Given(shards) }
    }

    /// A fingerprint of where a listed layout cuts, for the signature that ranks compare. It is
    /// empty for the other layouts, whose cuts follow from the lengths.
    pub(crate) fn cuts(&self) -> String {
        let Rule::Listed(shards) = &self.rule else { return String::new() };
        let ends = |shard: &IntervalSet<Global>| Vec::from_iter(shard.iter().map(Interval::end));
        format!(" {}", fingerprint(&Vec::from_iter(shards.iter().map(ends))))
    }

    /// How many tokens there would be if uneven shards were all as long as the longest.
    pub(crate) fn padded_tokens(&self) -> usize {
        let longest = match &self.rule {
            Rule::Listed(shards) => shards.iter().map(IntervalSet::len).max(),
            Rule::Given(shards) => shards.iter().map(Shard::len).max(),
            _ => None,
        };
        let longest = longest.unwrap_or(0);
        if longest > self.tokens.div_ceil(self.ranks) { longest * self.ranks } else { self.tokens }
    }

    pub(crate) fn shard(&self, rank: usize) -> Shard {
        self.joint_shard(rank..rank + 1)
    }

    /// What the `group`th group of `size` neighbouring ranks holds.
    pub(crate) fn group_shard(&self, group: usize, size: usize) -> Shard {
        self.joint_shard(group * size..(group + 1) * size)
    }

    /// Returns a function that takes a set of tokens and one counter for each group of `size`
    /// ranks. It adds to each counter how many of the tokens that group holds.
    pub(crate) fn census(&self, size: usize) -> impl Fn(&IntervalSet<Global>, &mut [u64]) {
        let shards: Vec<_> =
            (0..self.ranks / size).map(|group| self.group_shard(group, size)).collect();
        move |tokens, counts| {
            let Rule::Striped { lead } = self.rule else {
                for (count, shard) in counts.iter_mut().zip(&shards) {
                    let runs =
                        shard.runs().map(|run| Interval::new(run.start, run.start + run.len));
                    *count += runs.map(|run| tokens.pack(run).len() as u64).sum::<u64>();
                }
                return;
            };
            // Of the first n tokens, every rank holds n / ranks, and the first n % ranks ranks hold
            // one more. A run is the difference of two such prefixes. So `held` counts as if every
            // rank had the extra token, and `drops` marks the rank from which that stops being
            // true.
            let (mut held, mut drops) = (0, vec![0; self.ranks]);
            for run in tokens.iter() {
                for (position, sign) in [(run.end(), 1), (run.start(), -1)] {
                    let before = position.min(self.tokens);
                    held += sign * (before / self.ranks + 1) as i64;
                    drops[before % self.ranks] += sign;
                }
            }
            for (offset, drop) in drops.into_iter().enumerate() {
                held -= drop;
                counts[(offset + lead) % self.ranks / size] += held as u64;
            }
        }
    }

    /// The tokens that the neighbouring ranks `holders` hold together.
    fn joint_shard(&self, holders: Range<usize>) -> Shard {
        let Self { tokens, ranks, .. } = *self;
        let (least, longer) = (tokens / ranks, tokens % ranks);
        // The tokens held by all the ranks before the first holder, and by all up to the last, if
        // each rank holds `part` of its share.
        let before = |part: fn(usize) -> usize| {
            [holders.start, holders.end].map(|rank| {
                rank.min(longer) * part(least + 1) + rank.saturating_sub(longer) * part(least)
            })
        };
        let dense = |[start, end]: [usize; 2]| Run::dense(start, end);
        match &self.rule {
            Rule::Contiguous => Shard::from_iter([dense(before(|share| share))]),
            Rule::Zigzag => {
                let [near, far] = before(|share| share / 2);
                let front = dense(before(|share| share.div_ceil(2)));
                Shard::from_iter([front, Run::dense(tokens - far, tokens - near)])
            }
            Rule::Striped { lead } => {
                let start = (holders.start + ranks - lead) % ranks;
                Shard::from_iter([Run::strided(start, tokens, holders.len(), ranks)])
            }
            Rule::Given(shards) => shards[holders.start].clone(),
            Rule::Listed(lists) => {
                let all: IntervalSet<_> =
                    lists[holders.clone()].iter().flat_map(IntervalSet::iter).collect();
                all.iter().map(|run| Run::dense(run.start(), run.end())).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Sequence;

    fn partition(layout: Layout, tokens: usize, ranks: usize) -> Partition {
        Partitions::new(layout, &Mask::new(&Sequence::new(tokens).causal()).unwrap(), ranks)
            .unwrap()
            .queries
    }

    fn positions(partition: &Partition, size: usize) -> Vec<Vec<usize>> {
        let groups = 0..partition.ranks / size;
        groups.map(|group| partition.group_shard(group, size).positions().collect()).collect()
    }

    #[test]
    fn seven_tokens_on_three_ranks() {
        let seven = |layout| positions(&partition(layout, 7, 3), 1);
        assert_eq!(seven(Layout::Contiguous), [vec![0, 1, 2], vec![3, 4], vec![5, 6]]);
        assert_eq!(seven(Layout::Zigzag), [vec![0, 1, 6], vec![2, 5], vec![3, 4]]);
        assert_eq!(seven(Layout::Striped), [vec![0, 3, 6], vec![1, 4], vec![2, 5]]);
        let later = positions(&Partition::striped(7, 3, 2), 1);
        assert_eq!(later, [vec![1, 4], vec![2, 5], vec![0, 3, 6]]);
    }

    #[test]
    fn every_token_is_held_once_in_rising_and_even_shards() {
        for layout in Layout::FIXED {
            for (tokens, ranks) in (0..40).flat_map(|tokens| (1..10).map(move |n| (tokens, n))) {
                let partition = partition(layout, tokens, ranks);
                let shards = positions(&partition, 1);
                let even = tokens / ranks..=tokens.div_ceil(ranks);
                assert!(shards.iter().all(|shard| even.contains(&shard.len())));
                let mut all = shards.concat();
                all.sort_unstable();
                assert_eq!(all, (0..tokens).collect::<Vec<_>>());

                for size in (1..=ranks).filter(|size| ranks % size == 0) {
                    for (group, members) in shards.chunks(size).enumerate() {
                        let (shard, mut joint) =
                            (partition.group_shard(group, size), members.concat());
                        joint.sort_unstable();
                        assert_eq!(shard.positions().collect::<Vec<_>>(), joint);
                        for end in 0..=tokens {
                            let below = joint.iter().filter(|&&position| position < end).count();
                            assert_eq!(shard.rows(Interval::new(0, end)).len(), below);
                        }
                    }
                }
            }
        }
    }
}
