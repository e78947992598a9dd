//! Ranks that pool their tokens: where each member's rows lie among those of all.

use std::ops::Range;

use crate::{
    Result,
    interval::{IntervalSet, Local},
    layout::{Deal, Shard},
};

/// For each member of a team, its rows among the team's.
pub(crate) type Places = Vec<IntervalSet<Local>>;

#[derive(Clone, Debug)]
pub(crate) struct Team {
    pub(crate) ranks: Range<usize>,
    /// This rank's number within the team.
    pub(crate) member: usize,
    pub(crate) queries: Places,
    /// Empty if the keys stay where they are.
    pub(crate) keys: Places,
}

impl Team {
    pub(super) fn places(deal: &Deal, ranks: Range<usize>, pooled: &Shard) -> Result<Places> {
        ranks.map(|rank| pooled.rows_holding(&deal.shard(rank))).collect()
    }
}

/// One round of giving every rank all the queries. The rows that a rank has double in each. Partial
/// results take the same rounds backwards, and halve in each.
#[derive(Clone, Debug)]
pub(crate) struct Round {
    /// A rank, and the rows that this one passes to it.
    pub(crate) onward: (usize, IntervalSet<Local>),
    /// A rank, and the rows that this one gets from it.
    pub(crate) inward: (usize, IntervalSet<Local>),
}

impl Round {
    /// For each round, how far rows travel, and for how many ranks, starting with the sender's own.
    pub(crate) fn reaches(ranks: usize) -> impl Iterator<Item = (usize, usize)> {
        let distances = std::iter::successors(Some(1), |distance| Some(distance * 2));
        distances.take_while(move |&d| d < ranks).map(move |d| (d, d.min(ranks - d)))
    }

    pub(super) fn all(places: &Places, rank: usize) -> Vec<Self> {
        let ranks = places.len();
        let rows = |first: usize, count: usize| {
            (first..first + count).flat_map(|rank| places[rank % ranks].iter()).collect()
        };
        let round = |(distance, count): (usize, usize)| Self {
            onward: ((rank + ranks - distance) % ranks, rows(rank, count)),
            inward: ((rank + distance) % ranks, rows(rank + distance, count)),
        };
        Self::reaches(ranks).map(round).collect()
    }
}
