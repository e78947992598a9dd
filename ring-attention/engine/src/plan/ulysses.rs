//! The ranks that exchange tokens before and after the ring schedule, under Ulysses and under
//! pass-q.

use std::ops::Range;

use super::partition::{Partition, Shard};
use crate::{
    error::Result,
    spec::{IntervalSet, Local},
};

/// For each member of a group, where its tokens lie among the rows of the whole group.
pub(crate) type MemberRows = Vec<IntervalSet<Local>>;

/// Neighbouring ranks that exchange their tokens in an all-to-all. Under pass-q the group is all
/// the ranks, and only their queries move.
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

/// One round of pass-q's all-gather of the queries. The rows that a rank has double in each round.
/// The running states return through the same rounds in reverse, and halve in each.
#[derive(Clone, Debug)]
pub(crate) struct Round {
    /// What this rank sends.
    pub(crate) onward: PeerRows,
    /// What it receives.
    pub(crate) inward: PeerRows,
}

/// The extent of a [`Round`], which is the same for every rank.
#[derive(Clone, Copy)]
pub(super) struct Reach {
    /// How many ranks away the rows go.
    pub(super) distance: usize,
    /// How many ranks' queries are sent: the sender's own, and those of the ranks after it.
    pub(super) holders: usize,
}

impl Round {
    /// The reach of each round, in order.
    pub(super) fn reaches(ranks: usize) -> impl Iterator<Item = Reach> {
        let distances = std::iter::successors(Some(1), |distance| Some(distance * 2));
        distances
            .take_while(move |&distance| distance < ranks)
            .map(move |distance| Reach { distance, holders: distance.min(ranks - distance) })
    }

    pub(super) fn all(places: &MemberRows, rank: usize) -> Vec<Self> {
        let ranks = places.len();
        let rows = |first: usize, count: usize| {
            (first..first + count).flat_map(|rank| places[rank % ranks].iter()).collect()
        };
        let round = |Reach { distance, holders }| Self {
            onward: PeerRows { peer: (rank + ranks - distance) % ranks, rows: rows(rank, holders) },
            inward: PeerRows {
                peer: (rank + distance) % ranks,
                rows: rows(rank + distance, holders),
            },
        };
        Self::reaches(ranks).map(round).collect()
    }
}
