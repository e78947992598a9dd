//! What each rank computes and sends, counted exactly, without making its plan.

use super::{
    call_shape::{Exchange, Exchanges, KeyBytes},
    model::Model,
};
use crate::{
    error::{Result, zeroed},
    plan::{HeadShare, Lengths, Method, Partitions, Round, VisibleKeys, ulysses::Reach},
    spec::{Dimensions, Strategy},
};

/// One rank's part of a [`Forecast`](crate::Forecast).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankForecast {
    /// The visible query-key pairs that it computes in one pass, over all heads and entries. Exact.
    pub pairs: u64,
    /// The bytes of tensors that it sends, not counting a bias or a dense mask. Exact.
    pub bytes_sent: u64,
    /// Its own tensors and its working memory. An estimate.
    pub peak_bytes: u64,
}

/// A Ulysses group's part in the ring schedule, for one head, summed over the variants of the mask.
#[derive(Clone, Copy, Default)]
struct Totals {
    pairs: u64,
    /// The rows of keys that it sends, its own and relayed ones.
    sent: u64,
    /// The rows of keys that it receives.
    borrowed: u64,
    /// The rows in the largest K/V block that it receives.
    largest_block: u64,
}

/// The rows of one array that a member sends, before a pass and after it. A row is one head of one
/// token.
#[derive(Clone, Copy)]
struct RowsSent {
    before: f64,
    after: f64,
}

impl Model<'_> {
    pub(super) fn traffic(
        &self,
        partitions: &Partitions,
        method: Method,
    ) -> Result<Vec<RankForecast>> {
        let (call, ranks, size) = (&self.call, self.cluster.ranks(), method.ulysses);
        let is_pass_q = method.strategy == Strategy::PassQ;
        let totals =
            if is_pass_q { self.at_home(partitions)? } else { self.in_ring(partitions, method) };
        let lengths = partitions.lengths();
        let held: Vec<_> = (0..ranks).map(|rank| partitions.lengths_of(rank)).collect();
        let shares: Vec<_> = (0..size).map(|member| method.share(&call.dims, member)).collect();
        let variants = self.mask.batch().variants().max(1);

        let of_rank = |rank: usize| {
            let (group, share) = (totals[rank / size], &shares[rank % size]);
            let members = &held[rank / size * size..][..size];
            let queries = members.iter().map(|held| held.queries).sum();
            let of_group = Lengths {
                queries: if is_pass_q { lengths.queries } else { queries },
                keys: members.iter().map(|held| held.keys).sum(),
            };
            let work = share.dims(&call.dims, of_group);

            let KeyBytes { stored: key, gradient } = call.key_bytes();
            let entries = work.batch / variants;
            let mut per_head = group.sent as f64 * key;
            if call.backward {
                per_head = 2.0 * per_head + group.borrowed as f64 * gradient;
            }
            let exchanged = match is_pass_q {
                true => self.pass_q_bytes(method, &held, rank),
                false => self.all_to_all_bytes(method, &shares, rank % size, held[rank], of_group),
            };

            // Its buffers hold the K/V blocks that it borrows, and in the first stage also its own
            // rows, packed for sending.
            let packed = group.sent.min((of_group.keys * variants) as u64);
            let at_once = match method.strategy {
                Strategy::AllGather => group.borrowed + packed,
                _ => group.borrowed.min(2 * group.largest_block).max(group.largest_block + packed),
            };
            let Lengths { queries, keys } = held[rank];
            let own = call.tensor_bytes(&Dimensions { queries, keys, ..call.dims });
            let buffered = at_once as f64 / variants as f64;
            RankForecast {
                pairs: group.pairs.saturating_mul((entries * work.heads) as u64),
                bytes_sent: (per_head * (entries * work.kv_heads) as f64 + exchanged) as u64,
                peak_bytes: (own
                    + call.working_bytes(method, lengths, &work, buffered, self.cluster))
                    as u64,
            }
        };
        Ok((0..ranks).map(of_rank).collect())
    }

    /// The totals of each group in a ring schedule.
    ///
    /// A K/V block is relayed if the rank before its borrower sees every key of it that the
    /// borrower sees. That is the rule of [`Schedule`](crate::plan::Schedule), restated so that it
    /// needs only counts.
    fn in_ring(&self, Partitions { queries, keys }: &Partitions, method: Method) -> Vec<Totals> {
        let groups = keys.ranks / method.ulysses;
        let visible =
            |group| VisibleKeys::new(self.mask, &queries.group_shard(group, method.ulysses));
        let (census, relays) = (keys.census(method.ulysses), method.steps_per_stage(groups) == 1);
        let (mut totals, mut behind) = (vec![Totals::default(); groups], visible(groups - 1));
        for borrower in 0..groups {
            let (own, previous) = (visible(borrower), (borrower + groups - 1) % groups);
            let (mut wanted, mut lacking) = (vec![0; groups], vec![0; groups]);
            for (own, behind) in own.seen.iter().zip(&behind.seen) {
                census(own, &mut wanted);
                census(&own.without(behind), &mut lacking);
            }
            wanted[borrower] = 0;
            for (owner, (&rows, lacking)) in wanted.iter().zip(lacking).enumerate() {
                totals[if relays && lacking == 0 { previous } else { owner }].sent += rows;
            }
            totals[borrower] = Totals {
                pairs: own.pairs,
                borrowed: wanted.iter().sum(),
                largest_block: wanted.into_iter().max().unwrap_or(0),
                ..totals[borrower]
            };
            behind = own;
        }
        totals
    }

    /// The totals under pass-q, where each rank computes all the pairs of its own keys.
    fn at_home(&self, Partitions { queries, keys }: &Partitions) -> Result<Vec<Totals>> {
        // Each entry first counts how many more queries see its key than the key before. A prefix
        // sum then turns that into how many see it.
        let mut viewers = zeroed::<i32>(&[keys.tokens + 1])?;
        for variant in 0..self.mask.batch().variants() {
            let mut reader = self.mask.reader(variant);
            for query in 0..queries.tokens {
                for range in reader.seen(query).iter() {
                    viewers[range.start()] += 1;
                    viewers[range.end()] -= 1;
                }
            }
        }
        (1..viewers.len()).for_each(|key| viewers[key] += viewers[key - 1]);
        let pairs = |rank| keys.shard(rank).positions().map(|key| viewers[key] as u64).sum();
        Ok((0..keys.ranks).map(|rank| Totals { pairs: pairs(rank), ..Totals::default() }).collect())
    }

    /// The bytes of queries and running states that `rank` sends under pass-q, given the tokens
    /// that each rank holds.
    fn pass_q_bytes(&self, method: Method, held: &[Lengths], rank: usize) -> f64 {
        let queries = |first: usize, count: usize| {
            (first..first + count).map(|rank| held[rank % held.len()].queries as f64).sum::<f64>()
        };
        let Exchanges { before, after } = self.call.exchanges(method, false);
        let (there, back) = (before[0].bytes, after[0].bytes);
        let round = |Reach { distance, holders }| {
            there * queries(rank, holders) + back * queries(rank + distance, holders)
        };
        self.call.dims.heads as f64 * Round::reaches(held.len()).map(round).sum::<f64>()
    }

    /// The bytes that a member sends in the all-to-alls of its Ulysses group, given the tokens that
    /// it holds and those of the whole group.
    fn all_to_all_bytes(
        &self,
        method: Method,
        shares: &[HeadShare],
        member: usize,
        held: Lengths,
        of_group: Lengths,
    ) -> f64 {
        // Before a pass, a member sends its own tokens for the others' heads. After it, the member
        // sends the others' tokens for its own heads.
        let rows = [false, true].map(|of_keys| {
            let heads =
                |share: &HeadShare| if of_keys { share.kv_heads.len() } else { share.heads.len() };
            let tokens = |lengths: Lengths| if of_keys { lengths.keys } else { lengths.queries };
            let (own, held) = (heads(&shares[member]), tokens(held));
            let others = shares.iter().map(heads).sum::<usize>() - own;
            RowsSent {
                before: others as f64 * held as f64,
                after: own as f64 * (tokens(of_group) - held) as f64,
            }
        });
        let rows = |array: Exchange| rows[usize::from(array.of_keys)];
        let passes = [false, true].into_iter().filter(|&back| !back || self.call.backward);
        let of_pass = |backward| {
            let Exchanges { before, after } = self.call.exchanges(method, backward);
            let before = before.into_iter().map(|array| array.bytes * rows(array).before);
            before.chain(after.into_iter().map(|array| array.bytes * rows(array).after))
        };
        passes.flat_map(of_pass).sum()
    }
}
