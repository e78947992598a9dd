//! One rank's part of a job: the queries that it computes, and how they meet the keys.
//!
//! Every strategy is a ring [`Schedule`], with or without an exchange before and after it.
//!
//! | Strategy | Exchange | The schedule |
//! | --- | --- | --- |
//! | ring | none | one step in each stage |
//! | all-gather | none | all steps in one stage |
//! | hybrid | all-to-all within each Ulysses group | one step in each stage, between the groups |
//! | ulysses | all-to-all among all ranks | a single step, on the exchanged keys |
//! | pass-q | every rank gets all the queries | a single step, on the rank's own keys |

use std::sync::Arc;

use super::{
    method::Method,
    partition::{Lengths, Partition, Shard},
    places::Places,
    schedule::{Schedule, Step},
    ulysses::{MemberRows, Round, UlyssesGroup},
};
use crate::{
    error::Result,
    spec::{BatchSize, Global, Interval, KeyRanges, Mask, Packed, RangeTable, Strategy},
};

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) method: Method,
    pub(crate) batch: BatchSize,
    /// The queries that this rank computes: its own, its Ulysses group's, or under pass-q all of
    /// them.
    pub(crate) queries: Shard,
    /// For each variant of the mask, the keys that each of those queries sees.
    ranges: Vec<RangeTable<Global>>,
    pub(crate) schedule: Schedule,
    /// In a cache's step, where the tokens are in their own sequences.
    pub(crate) places: Option<Arc<Places>>,
    /// The rows of the [`queries`](Self::queries), after the first, at which another sequence of a
    /// packed step starts.
    pub(crate) cuts: Vec<usize>,
    /// About how many queries and keys a rank works on in one stage. It sizes the head chunks, so
    /// it is the same on all ranks.
    pub(crate) bulk: Lengths,
    /// The ranks that this one exchanges rows with, before and after the schedule.
    pub(crate) ulysses: Option<UlyssesGroup>,
    /// The rounds in which pass-q sends the queries to every rank. It is empty for other
    /// strategies.
    pub(crate) rounds: Vec<Round>,
}

impl Plan {
    /// Makes the plan of `rank`.
    pub(crate) fn new(
        mask: &Mask,
        queries: &Partition,
        keys: &Partition,
        method: Method,
        rank: usize,
    ) -> Result<Self> {
        let (ranks, size) = (queries.ranks, method.ulysses);
        let is_pass_q = method.strategy == Strategy::PassQ;
        let (members, computed) = match is_pass_q {
            true => (0..ranks, Shard::whole(queries.tokens)),
            false => (
                rank / size * size..(rank / size + 1) * size,
                queries.group_shard(rank / size, size),
            ),
        };
        // The ranges are the largest part of a plan. Reserving them first refuses a plan that does
        // not fit in memory before any time is spent on the rest.
        let room = |_| RangeTable::new(computed.len());
        let mut ranges: Vec<_> = (0..mask.batch().variants()).map(room).collect::<Result<_>>()?;
        for (variant, ranges) in ranges.iter_mut().enumerate() {
            let mut reader = mask.reader(variant);
            computed
                .positions()
                .try_for_each(|query| ranges.push(reader.seen(query), |keys| keys))?;
        }
        let schedule = match is_pass_q {
            true => Schedule::at_home(mask, keys.shard(rank), rank),
            false => Schedule::new(mask, queries, keys, method, rank),
        };
        let group = || -> Result<_> {
            Ok(UlyssesGroup {
                member: rank - members.start,
                queries: UlyssesGroup::member_rows(queries, members.clone(), &computed)?,
                keys: match is_pass_q {
                    true => MemberRows::new(),
                    false => {
                        UlyssesGroup::member_rows(keys, members.clone(), &schedule.home().shard)?
                    }
                },
                ranks: members.clone(),
            })
        };
        let group = (members.len() > 1).then(group).transpose()?;
        let rounds =
            group.as_ref().filter(|_| is_pass_q).map(|group| Round::all(&group.queries, rank));

        let keys = keys.padded_tokens();
        Ok(Self {
            method,
            batch: mask.batch(),
            ranges,
            queries: computed,
            schedule,
            places: None,
            cuts: Vec::new(),
            bulk: Self::bulk(method, ranks, Lengths { queries: queries.padded_tokens(), keys }),
            ulysses: group,
            rounds: rounds.unwrap_or_default(),
        })
    }

    /// Makes it the plan of a cache's step.
    pub(super) fn with_places(self, places: Arc<Places>) -> Self {
        let before = |&query: &usize| self.queries.rows(Interval::new(0, query)).len();
        let mut cuts: Vec<_> = places.starts.iter().map(before).collect();
        cuts.retain(|row| (1..self.queries.len()).contains(row));
        cuts.dedup();
        Self { places: Some(places), cuts, ..self }
    }

    /// The value of the field `bulk`, for a sequence of these lengths. The cost model needs it
    /// without making a plan.
    pub(crate) fn bulk(
        method: Method,
        ranks: usize,
        Lengths { queries, keys }: Lengths,
    ) -> Lengths {
        let groups = ranks / method.ulysses;
        match method.strategy {
            // No block is received, so the keys take no room.
            Strategy::PassQ => Lengths { queries, keys: 0 },
            _ => Lengths {
                queries: queries.div_ceil(groups),
                keys: keys.div_ceil(groups) * method.steps_per_stage(groups),
            },
        }
    }

    /// For each query, the rows of the step's block that it sees, or `only` some of them.
    pub(crate) fn block_ranges(
        &self,
        step: &Step,
        variant: usize,
        only: Option<Interval<Packed>>,
    ) -> Result<RangeTable<Packed>> {
        let rows = step.block.rows.of(variant);
        let only = only.unwrap_or(Interval::new(0, rows.len()));
        // Most blocks are one run of the sequence, and then a key's row needs no search.
        let hull = rows.iter().fold(Interval::default(), Interval::hull);
        let first = (!hull.is_empty()).then(|| step.shard.position(hull.start()));
        if let Some(first) =
            first.filter(|first| step.shard.position(hull.end() - 1) - first < rows.len())
        {
            let row = |key: usize| key.saturating_sub(first);
            return self.ranges[variant].renumbered(|keys| {
                Interval::new(row(keys.start()), row(keys.end())).intersect(only)
            });
        }
        self.ranges[variant].renumbered(|keys| rows.pack(step.shard.rows(keys)).intersect(only))
    }

    /// The row that cuts the work on the step's shard about in half, judged by a sample of the
    /// queries. The middle row would not do: under a causal mask, the first half of the rows is
    /// three quarters of the work.
    pub(crate) fn middle(&self, step: &Step) -> usize {
        const SAMPLE: usize = 1024;
        let stride = self.ranges.iter().map(RangeTable::len).sum::<usize>() / SAMPLE + 1;
        let sample = self.ranges.iter().flat_map(RangeTable::iter).step_by(stride);
        let seen: Vec<_> =
            sample.flat_map(KeyRanges::iter).map(|keys| step.shard.rows(keys)).collect();
        let pairs_before = |row: usize| -> u64 {
            seen.iter().map(|rows| rows.intersect(Interval::new(0, row)).len() as u64).sum()
        };
        let (mut low, mut high) = (0, step.shard.len());
        let half = pairs_before(high) / 2;
        while low < high {
            let row = low.midpoint(high);
            if pairs_before(row) < half { low = row + 1 } else { high = row }
        }
        low
    }

    /// The global position of each row of the step's block.
    pub(crate) fn block_positions(&self, step: &Step, variant: usize) -> Result<Vec<u32>> {
        let mut keys = step.shard.positions_of(step.block.rows.of(variant))?;
        self.places.iter().for_each(|places| places.locate_keys(variant, &mut keys));
        Ok(keys)
    }
}
