//! Ranks that exchange their tokens, as Ulysses and pass-q do: where each member's rows lie among
//! those of all.

use std::ops::Range;

use super::partition::{Partition, Shard};
use crate::{
    error::Result,
    spec::{IntervalSet, Local},
};

/// For each member of a group, its rows among the group's.
pub(crate) type MemberRows = Vec<IntervalSet<Local>>;

/// Under pass-q it is all the ranks, and only their queries move.
#[derive(Clone, Debug)]
pub(crate) struct UlyssesGroup {
    pub(crate) ranks: Range<usize>,
    /// This rank's number within the group.
    pub(crate) member: usize,
    pub(crate) queries: MemberRows,
    /// Empty if the keys stay where they are.
    pub(crate) keys: MemberRows,
}

impl UlyssesGroup {
    pub(super) fn member_rows(
        partition: &Partition,
        ranks: Range<usize>,
        all: &Shard,
    ) -> Result<MemberRows> {
        ranks.map(|rank| all.rows_holding(&partition.shard(rank))).collect()
    }
}

/// Some queries, and the rank that they go to or come from.
#[derive(Clone, Debug)]
pub(crate) struct PeerRows {
    pub(crate) peer: usize,
    pub(crate) rows: IntervalSet<Local>,
}

/// One round of giving every rank all the queries. The rows that a rank has double in each.
/// Running states take the same rounds backwards, and halve in each.
#[derive(Clone, Debug)]
pub(crate) struct Round {
    /// What this rank sends.
    pub(crate) onward: PeerRows,
    /// What it receives.
    pub(crate) inward: PeerRows,
}

impl Round {
    /// For each round, how far rows travel, and for how many ranks, starting with the sender's own.
    pub(crate) fn reaches(ranks: usize) -> impl Iterator<Item = (usize, usize)> {
        let distances = std::iter::successors(Some(1), |distance| Some(distance * 2));
        distances.take_while(move |&d| d < ranks).map(move |d| (d, d.min(ranks - d)))
    }

    pub(super) fn all(places: &MemberRows, rank: usize) -> Vec<Self> {
        let ranks = places.len();
        let rows = |first: usize, count: usize| {
            (first..first + count).flat_map(|rank| places[rank % ranks].iter()).collect()
        };
        let round = |(distance, count): (usize, usize)| Self {
            onward: PeerRows { peer: (rank + ranks - distance) % ranks, rows: rows(rank, count) },
            inward: PeerRows {
                peer: (rank + distance) % ranks,
                rows: rows(rank + distance, count),
            },
        };
        Self::reaches(ranks).map(round).collect()
    }
}
