//! How much work and traffic a layout gives each rank, whatever the heads.
//!
//! A rank's pairs are counted exactly. How they fall among the steps comes from a sample of its
//! queries, and only some ranks are followed, so a survey takes about one pass over the tokens.

use std::ops::Range;

use crate::{
    plan::{Method, Partitions, Shard, VisibleKeys},
    spec::{Global, IntervalSet, Mask, Strategy},
};

/// The most ranks or groups that are followed, besides the busiest.
const FOLLOWED: usize = 16;
/// The most queries that are sampled from each.
const SAMPLED_QUERIES: usize = 64;
/// The most intervals that are kept of a rank's visible keys.
const INTERVALS: usize = 64;

/// What some queries do with one shard of keys, for one head of an average batch entry.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    /// The first of the ranks that hold the keys.
    pub(super) owner: usize,
    pub(super) pairs: f64,
    /// The queries that see any of the keys.
    pub(super) visits: f64,
    /// The keys that any of the queries sees.
    pub(super) rows: f64,
}

/// A rank or a group that is followed through the job.
pub(super) struct Sample {
    pub(super) ranks: Range<usize>,
    /// Its load at each ring step.
    pub(super) loads: Vec<Load>,
}

/// What one rank's queries see, over all variants of the mask.
struct RankSurvey {
    pairs: u64,
    /// A superset of the visible keys, in at most [`INTERVALS`] intervals.
    seen: IntervalSet<Global>,
}

/// A shard of keys, and the first of the ranks that hold it.
struct OwnedKeys<'a> {
    owner: usize,
    keys: &'a Shard,
}

pub(super) struct Survey<'a> {
    mask: &'a Mask<'a>,
    pub(super) partitions: &'a Partitions,
    ranks: Vec<RankSurvey>,
}

impl<'a> Survey<'a> {
    pub(super) fn new(mask: &'a Mask<'a>, partitions: &'a Partitions) -> Self {
        let of_rank = |rank| {
            let visible = VisibleKeys::new(mask, &partitions.queries.shard(rank));
            RankSurvey { pairs: visible.pairs, seen: visible.any().coarse(INTERVALS) }
        };
        Self { mask, partitions, ranks: (0..partitions.ranks()).map(of_rank).collect() }
    }

    /// The loads of some evenly spaced Ulysses groups, and of the busiest.
    pub(super) fn samples(&self, method: Method) -> Vec<Sample> {
        let (Partitions { queries, keys }, size) = (self.partitions, method.ulysses);
        let (ranks, groups) = (self.ranks.len(), self.ranks.len() / size);
        let members = |group: usize| group * size..(group + 1) * size;
        let count = groups.min(FOLLOWED);
        let evenly = (0..count).map(|index| index * (groups - 1) / (count - 1).max(1));
        let busiest = (0..groups).max_by_key(|&group| self.pairs(members(group)));
        let mut followed: Vec<_> = evenly.chain(busiest).collect();
        followed.sort_unstable();
        followed.dedup();

        let shards: Vec<_> = (0..groups).map(|group| keys.group_shard(group, size)).collect();
        let block = |group: usize| OwnedKeys { owner: group * size, keys: &shards[group] };
        let loads = if method.strategy == Strategy::PassQ {
            let all = self.loads(
                0..ranks,
                &Shard::whole(queries.tokens),
                followed.iter().map(|&group| block(group)),
            );
            all.into_iter().map(|load| vec![load]).collect()
        } else {
            let of_group = |&group: &usize| {
                let steps = (0..groups).map(|step| block((group + groups - step) % groups));
                self.loads(members(group), &queries.group_shard(group, size), steps)
            };
            followed.iter().map(of_group).collect::<Vec<_>>()
        };
        followed
            .into_iter()
            .zip(loads)
            .map(|(group, loads)| Sample { ranks: members(group), loads })
            .collect()
    }

    fn pairs(&self, holders: Range<usize>) -> u64 {
        self.ranks[holders].iter().map(|rank| rank.pairs).sum()
    }

    /// What the `queries` of some `holders` do with each of the `blocks`.
    fn loads<'b>(
        &self,
        holders: Range<usize>,
        queries: &Shard,
        blocks: impl Iterator<Item = OwnedKeys<'b>>,
    ) -> Vec<Load> {
        let variants = self.mask.batch().variants();
        let all = queries.len() * variants;
        let count = all.min(SAMPLED_QUERIES);
        let sample = |number: usize| {
            let row =
                ((2 * number + 1) as u64 * all as u64 / (2 * count * variants) as u64) as usize;
            let mut reader = self.mask.reader(number % variants);
            let seen: Vec<_> = reader.seen(queries.position(row)).iter().collect();
            // A long list is thinned out, and the pairs of the rest are scaled up to match.
            let step = seen.len().div_ceil(INTERVALS).max(1);
            seen.into_iter().step_by(step).map(|range| (range, step)).collect::<Vec<_>>()
        };
        let sampled: Vec<_> = (0..count).map(sample).collect();
        let pairs = self.pairs(holders.clone()) as f64 / variants.max(1) as f64;
        let per_pair = pairs
            / sampled
                .iter()
                .flatten()
                .map(|(range, step)| (range.len() * step) as f64)
                .sum::<f64>()
                .max(1.0);
        let per_visit = queries.len() as f64 / count.max(1) as f64;

        let seen = self.ranks[holders].iter().flat_map(|rank| rank.seen.iter());
        let seen = seen.collect::<IntervalSet<_>>().coarse(INTERVALS);
        // Filling the gaps has added keys that no query sees. There cannot be more visible keys
        // than visible pairs, so the count is scaled down to that.
        let per_row = (pairs / seen.len().max(1) as f64).min(1.0);
        let load = |OwnedKeys { owner, keys }: OwnedKeys| {
            let mut load = Load { owner, ..Load::default() };
            let rows = |seen: &Vec<_>| -> usize {
                seen.iter().map(|&(range, step)| keys.rows(range).len() * step).sum()
            };
            for rows in sampled.iter().map(rows).filter(|&rows| rows > 0) {
                (load.pairs, load.visits) =
                    (load.pairs + per_pair * rows as f64, load.visits + per_visit);
            }
            load.rows = per_row * seen.iter().map(|run| keys.rows(run).len()).sum::<usize>() as f64;
            load
        };
        blocks.map(load).collect()
    }
}
