//! One rank's part of a job: the queries that it computes, and how they meet the keys.
//!
//! Every strategy is a [`Tour`] of the keys, with or without a [`Team`] that pools its tokens first.
//!
//! | Strategy | Pooled | The tour |
//! | --- | --- | --- |
//! | ring | nothing | a step per turn |
//! | all-gather | nothing | all steps in one turn |
//! | hybrid | queries and keys, for a share of the heads | a step per turn, between teams |
//! | ulysses | the same, in one team | the pooled keys alone |
//! | pass-q | queries, by all ranks | the rank's own keys alone |

mod sight;
mod team;
mod tour;

pub(crate) use sight::{Selection, Sight};
pub(crate) use team::{Places, Round, Team};
pub(crate) use tour::{Parcel, Step, Tour};

use crate::{
    Result, Strategy,
    error::collected,
    interval::{Global, Interval, Packed},
    layout::{Deal, Shard},
    mask::{BatchSize, Mask},
    strategy::Method,
};

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) method: Method,
    pub(crate) batch: BatchSize,
    /// The queries that this rank computes: its own, or its team's.
    pub(crate) queries: Shard,
    /// For each variant of the mask, the keys that each of them sees.
    ranges: Vec<Vec<Interval<Global>>>,
    /// One for each array that the keys lie in. Only a cache has several.
    pub(crate) tours: Vec<Tour>,
    /// About how many queries, and keys, a rank works on in one turn. It is the same on all.
    pub(crate) bulk: [usize; 2],
    pub(crate) team: Option<Team>,
    /// Empty unless the queries go to every rank.
    pub(crate) rounds: Vec<Round>,
}

impl Plan {
    /// `keys` has one deal for each array of keys. Teams need there to be one.
    pub(crate) fn new(
        mask: &Mask,
        (queries, keys): (&Deal, &[Deal]),
        method: Method,
        rank: usize,
    ) -> Result<Self> {
        let (ranks, size) = (queries.ranks, method.team);
        let passes = method.strategy == Strategy::PassQ;
        let (members, pooled) = match passes {
            true => (0..ranks, Shard::whole(queries.tokens)),
            false => (
                rank / size * size..(rank / size + 1) * size,
                queries.team_shard(rank / size, size),
            ),
        };
        // These are the largest part, so a plan that does not fit is refused before any other is made.
        let room = |_| collected(pooled.len(), std::iter::empty());
        let mut ranges: Vec<_> = (0..mask.batch().variants()).map(room).collect::<Result<_>>()?;
        for (variant, ranges) in ranges.iter_mut().enumerate() {
            ranges.extend(mask.ranges(variant, pooled.positions()));
        }
        let tour = |keys: &Deal| match passes {
            true => Tour::at_home(mask, keys.shard(rank), rank),
            false => Tour::new(mask, [queries, keys], method, rank),
        };
        let tours: Vec<_> = keys.iter().map(tour).collect();
        let team = || -> Result<_> {
            Ok(Team {
                member: rank - members.start,
                queries: Team::places(queries, members.clone(), &pooled)?,
                keys: match passes {
                    true => Places::new(),
                    false => Team::places(&keys[0], members.clone(), &tours[0].home().shard)?,
                },
                ranks: members.clone(),
            })
        };
        let team = (members.len() > 1).then(team).transpose()?;
        let rounds = team.as_ref().filter(|_| passes).map(|team| Round::all(&team.queries, rank));

        let most_keys = keys.iter().map(|keys| keys.tokens).max().unwrap_or(0);
        Ok(Self {
            method,
            batch: mask.batch(),
            ranges,
            queries: pooled,
            tours,
            bulk: Self::bulk(method, ranks, [queries.tokens, most_keys]),
            team,
            rounds: rounds.unwrap_or_default(),
        })
    }

    /// The field of this name, for a sequence of so many queries and keys.
    pub(crate) fn bulk(method: Method, ranks: usize, [queries, keys]: [usize; 2]) -> [usize; 2] {
        let teams = ranks / method.team;
        match method.strategy {
            // No block is received, so the keys take no room.
            Strategy::PassQ => [queries, 0],
            _ => [queries.div_ceil(teams), keys.div_ceil(teams) * method.steps_per_turn(teams)],
        }
    }

    /// For each query, the rows of the step's block that it sees.
    pub(crate) fn block_ranges(
        &self,
        step: &Step,
        variant: usize,
    ) -> Result<Vec<Interval<Packed>>> {
        let (rows, ranges) = (step.block.rows.of(variant), &self.ranges[variant]);
        collected(ranges.len(), ranges.iter().map(|&seen| rows.pack(step.shard.rows(seen))))
    }

    /// The row of the step's shard that cuts the work on it about in half, going by a sample of the
    /// queries. Under a causal mask, the first half of the rows would be three quarters of the work.
    pub(crate) fn middle(&self, step: &Step) -> usize {
        const SAMPLE: usize = 1024;
        let stride = self.ranges.iter().map(Vec::len).sum::<usize>() / SAMPLE + 1;
        let sample = self.ranges.iter().flatten().step_by(stride);
        let seen: Vec<_> = sample.map(|&seen| step.shard.rows(seen)).collect();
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
        step.shard.positions_of(step.block.rows.of(variant))
    }
}
