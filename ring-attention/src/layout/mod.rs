//! Which tokens each rank holds.

mod balanced;
mod shard;

use std::{fmt, ops::Range, sync::Arc};

use shard::Run;
pub(crate) use shard::Shard;

use crate::{
    interval::{Global, Interval, IntervalSet},
    mask::{Mask, fingerprint},
};

/// How tokens are dealt to the ranks. Each rank holds its own in rising order, and no two shards
/// differ in length by more than one. The layout never changes the result beyond rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// Whichever is predicted to be fastest for the lengths, documents, padding and workload. It never
    /// depends on causality, windows, ranges or the strategy, so all of a model's layers get the same shards.
    #[default]
    Auto,
    /// One run each. Sends least under a window, or with short documents.
    Contiguous,
    /// One run from the front and its mirror from the back. Evens out a causal mask.
    Zigzag,
    /// One token at a time, in turn. Evens out any mask, and sends most.
    Striped,
    /// A few runs each, with equal work under the mask, cut between documents where possible. If
    /// there are not as many keys as queries, the keys are contiguous. Layers with other masks take
    /// these shards through [`Attention::with_mask`](crate::Attention::with_mask).
    Balanced,
}

impl Layout {
    /// The layouts that `Auto` chooses from, the preferred first. Under a window, striped shards would
    /// send every key to every rank.
    pub(crate) const AUTO: [Self; 3] = [Self::Contiguous, Self::Zigzag, Self::Balanced];
    #[cfg(test)]
    pub(crate) const FIXED: [Self; 4] =
        [Self::Contiguous, Self::Zigzag, Self::Balanced, Self::Striped];

    /// How it deals the queries, and the keys.
    pub(crate) fn deal(self, mask: &Mask, ranks: usize) -> [Deal; 2] {
        let rule = match self {
            Self::Auto | Self::Contiguous => Rule::Contiguous,
            Self::Zigzag => Rule::Zigzag,
            Self::Striped => Rule::Striped { first: 0, lead: 0 },
            Self::Balanced => Rule::Listed(balanced::deal(mask, ranks).into()),
        };
        let for_keys = match &rule {
            Rule::Listed(_) if mask.keys() != mask.queries() => Rule::Contiguous,
            rule => rule.clone(),
        };
        [(mask.queries(), rule), (mask.keys(), for_keys)].map(|(tokens, rule)| Deal {
            tokens,
            ranks,
            rule,
        })
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Some tokens, dealt to some ranks.
#[derive(Clone, Debug)]
pub(crate) struct Deal {
    pub(crate) tokens: usize,
    pub(crate) ranks: usize,
    rule: Rule,
}

#[derive(Clone, Debug)]
enum Rule {
    Contiguous,
    Zigzag,
    /// The tokens start at position `first`, which rank `lead` holds.
    Striped {
        first: usize,
        lead: usize,
    },
    Listed(Arc<[IntervalSet<Global>]>),
}

impl Deal {
    /// Deals `positions` one at a time, starting with rank `lead`. Unless that is 0, only single
    /// ranks have a [shard](Self::joint_shard).
    pub(crate) fn striped(positions: Range<usize>, ranks: usize, lead: usize) -> Self {
        Self {
            tokens: positions.len(),
            ranks,
            rule: Rule::Striped { first: positions.start, lead },
        }
    }

    /// What its layout and its lengths leave open, for ranks to compare.
    pub(crate) fn cuts(&self) -> String {
        let Rule::Listed(shards) = &self.rule else { return String::new() };
        let ends = |shard: &IntervalSet<Global>| Vec::from_iter(shard.iter().map(Interval::end));
        format!(" {}", fingerprint(&Vec::from_iter(shards.iter().map(ends))))
    }

    pub(crate) fn shard(&self, rank: usize) -> Shard {
        self.joint_shard(rank..rank + 1)
    }

    /// What the `team`th group of `size` neighbouring ranks holds.
    pub(crate) fn team_shard(&self, team: usize, size: usize) -> Shard {
        self.joint_shard(team * size..(team + 1) * size)
    }

    /// A function that adds, for each team of `size` ranks, how many of some tokens it holds.
    pub(crate) fn census(&self, size: usize) -> impl Fn(&IntervalSet<Global>, &mut [u64]) {
        let shards: Vec<_> =
            (0..self.ranks / size).map(|team| self.team_shard(team, size)).collect();
        move |tokens, counts| {
            let Rule::Striped { first, lead } = self.rule else {
                for (count, shard) in counts.iter_mut().zip(&shards) {
                    let runs =
                        shard.runs().map(|run| Interval::new(run.start, run.start + run.len));
                    *count += runs.map(|run| tokens.pack(run).len() as u64).sum::<u64>();
                }
                return;
            };
            // Before any position, every rank has so many tokens, and the first few ranks one more.
            let (mut held, mut drops) = (0, vec![0; self.ranks]);
            for run in tokens.iter() {
                for (position, sign) in [(run.end(), 1), (run.start(), -1)] {
                    let before = position.saturating_sub(first).min(self.tokens);
                    held += sign * (before / self.ranks + 1) as i64;
                    drops[before % self.ranks] += sign;
                }
            }
            for (lane, drop) in drops.into_iter().enumerate() {
                held -= drop;
                counts[(lane + lead) % self.ranks / size] += held as u64;
            }
        }
    }

    fn joint_shard(&self, holders: Range<usize>) -> Shard {
        let Self { tokens, ranks, .. } = *self;
        let (least, longer) = (tokens / ranks, tokens % ranks);
        // What the ranks before each end of the holders have, if each has `part` of its share.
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
            Rule::Striped { first, lead } => {
                let start = first + (holders.start + ranks - lead) % ranks;
                Shard::from_iter([Run::strided(start, first + tokens, holders.len(), ranks)])
            }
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

    fn deal(layout: Layout, tokens: usize, ranks: usize) -> Deal {
        let [deal, _] = layout.deal(&Mask::new(&Sequence::new(tokens).causal()).unwrap(), ranks);
        deal
    }

    fn dealt(deal: &Deal, size: usize) -> Vec<Vec<usize>> {
        let teams = 0..deal.ranks / size;
        teams.map(|team| deal.team_shard(team, size).positions().collect()).collect()
    }

    #[test]
    fn seven_tokens_on_three_ranks() {
        let seven = |layout| dealt(&deal(layout, 7, 3), 1);
        assert_eq!(seven(Layout::Contiguous), [vec![0, 1, 2], vec![3, 4], vec![5, 6]]);
        assert_eq!(seven(Layout::Zigzag), [vec![0, 1, 6], vec![2, 5], vec![3, 4]]);
        assert_eq!(seven(Layout::Striped), [vec![0, 3, 6], vec![1, 4], vec![2, 5]]);
        let later = dealt(&Deal::striped(10..17, 3, 2), 1);
        assert_eq!(later, [vec![11, 14], vec![12, 15], vec![10, 13, 16]]);
    }

    #[test]
    fn every_token_is_dealt_once_in_rising_and_even_shards() {
        for layout in Layout::FIXED {
            for (tokens, ranks) in (0..40).flat_map(|tokens| (1..10).map(move |n| (tokens, n))) {
                let deal = deal(layout, tokens, ranks);
                let shards = dealt(&deal, 1);
                let even = tokens / ranks..=tokens.div_ceil(ranks);
                assert!(shards.iter().all(|shard| even.contains(&shard.len())));
                let mut all = shards.concat();
                all.sort_unstable();
                assert_eq!(all, (0..tokens).collect::<Vec<_>>());

                for size in (1..=ranks).filter(|size| ranks % size == 0) {
                    for (team, members) in shards.chunks(size).enumerate() {
                        let (shard, mut joint) = (deal.team_shard(team, size), members.concat());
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
