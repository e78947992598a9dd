//! What each rank computes and sends, counted exactly, without making its plan.

use super::{Model, RankForecast};
use crate::{
    Dimensions, Result,
    error::zeroed,
    layout::Deal,
    plan::{Round, Sight},
    strategy::{Method, Share, Strategy},
};

/// A team's part in the tour, for one head, summed over the variants of the mask.
#[derive(Clone, Copy, Default)]
struct Totals {
    pairs: u64,
    /// Rows of keys.
    sent: u64,
    borrowed: u64,
    largest_block: u64,
}

impl Model<'_> {
    pub(super) fn traffic(&self, deals: &[Deal; 2], method: Method) -> Result<Vec<RankForecast>> {
        let (demand, ranks, size) = (&self.demand, self.cluster.ranks(), method.team);
        let passes = method.strategy == Strategy::PassQ;
        let totals = if passes { self.at_home(deals)? } else { self.on_tour(deals, method) };
        let lengths = deals.each_ref().map(|deal| deal.tokens);
        let held: Vec<_> =
            (0..ranks).map(|rank| deals.each_ref().map(|deal| deal.shard(rank).len())).collect();
        let shares: Vec<_> = (0..size).map(|member| method.share(&demand.dims, member)).collect();
        let variants = self.mask.batch().variants().max(1);

        let of_rank = |rank: usize| {
            let (team, share) = (totals[rank / size], &shares[rank % size]);
            let members = &held[rank / size * size..][..size];
            let mut pooled = [0, 1].map(|side| members.iter().map(|held| held[side]).sum());
            pooled[0] = if passes { lengths[0] } else { pooled[0] };
            let work = share.dims(&demand.dims, pooled);

            let ([key, gradient], entries) = (demand.key_bytes(), work.batch / variants);
            let mut per_unit = team.sent as f64 * key;
            if demand.backward {
                per_unit = 2.0 * per_unit + team.borrowed as f64 * gradient;
            }
            let pooling = match passes {
                true => self.passing_bytes(method, &held, rank),
                false => self.trading_bytes(method, &shares, rank % size, [held[rank], pooled]),
            };

            let at_once = match method.strategy {
                Strategy::AllGather => team.borrowed,
                _ => team.borrowed.min(2 * team.largest_block),
            };
            let [queries, keys] = held[rank];
            let own = demand.tensor_bytes(&Dimensions { queries, keys, ..demand.dims });
            let borrowed = at_once as f64 / variants as f64;
            RankForecast {
                pairs: team.pairs.saturating_mul((entries * work.heads) as u64),
                bytes_sent: (per_unit * (entries * work.kv_heads) as f64 + pooling) as u64,
                peak_bytes: (own
                    + demand.working_bytes(
                        (method, ranks, lengths),
                        &work,
                        borrowed,
                        &self.cluster.rates,
                    )) as u64,
            }
        };
        Ok((0..ranks).map(of_rank).collect())
    }

    /// A block is passed on if it has none of the keys that its borrower sees and the rank before does
    /// not. That is the rule of a tour, put so that it needs only counts.
    fn on_tour(&self, [queries, keys]: &[Deal; 2], method: Method) -> Vec<Totals> {
        let teams = keys.ranks / method.team;
        let sight = |team| Sight::new(self.mask, &queries.team_shard(team, method.team));
        let (census, relays) = (keys.census(method.team), method.steps_per_turn(teams) == 1);
        let (mut totals, mut behind) = (vec![Totals::default(); teams], sight(teams - 1));
        for borrower in 0..teams {
            let (own, previous) = (sight(borrower), (borrower + teams - 1) % teams);
            let (mut wanted, mut lacking) = (vec![0; teams], vec![0; teams]);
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

    /// Where each rank computes the pairs of its own keys.
    fn at_home(&self, [queries, keys]: &[Deal; 2]) -> Result<Vec<Totals>> {
        // First how many more queries see each key than the key before, then how many see it.
        let mut viewers = zeroed::<i32>(&[keys.tokens + 1])?;
        for variant in 0..self.mask.batch().variants() {
            for range in self.mask.ranges(variant, 0..queries.tokens) {
                viewers[range.start()] += 1;
                viewers[range.end()] -= 1;
            }
        }
        (1..viewers.len()).for_each(|key| viewers[key] += viewers[key - 1]);
        let pairs = |rank| keys.shard(rank).positions().map(|key| viewers[key] as u64).sum();
        Ok((0..keys.ranks).map(|rank| Totals { pairs: pairs(rank), ..Totals::default() }).collect())
    }

    /// What a rank sends of queries and partial results, given the tokens that each rank holds.
    fn passing_bytes(&self, method: Method, held: &[[usize; 2]], rank: usize) -> f64 {
        let queries = |first: usize, count: usize| {
            (first..first + count).map(|rank| held[rank % held.len()][0] as f64).sum::<f64>()
        };
        let [there, back] = self.demand.exchanges(method, false).map(|one| one[0].bytes);
        let round = |(distance, count)| {
            there * queries(rank, count) + back * queries(rank + distance, count)
        };
        self.demand.dims.heads as f64 * Round::reaches(held.len()).map(round).sum::<f64>()
    }

    /// What a member sends to its team, given the tokens that it holds and that the team does.
    fn trading_bytes(
        &self,
        method: Method,
        shares: &[Share],
        member: usize,
        [held, pooled]: [[usize; 2]; 2],
    ) -> f64 {
        let bytes = [false, true].map(|of_keys| {
            let heads =
                |share: &Share| if of_keys { share.kv_heads.len() } else { share.heads.len() };
            let (own, side) = (heads(&shares[member]), usize::from(of_keys));
            let others = shares.iter().map(heads).sum::<usize>() - own;
            [others as f64 * held[side] as f64, own as f64 * (pooled[side] - held[side]) as f64]
        });
        let passes = [false, true].into_iter().filter(|&back| !back || self.demand.backward);
        let of_pass = |backward| {
            let ways = self.demand.exchanges(method, backward).into_iter().enumerate();
            ways.flat_map(|(way, all)| {
                all.into_iter().map(move |one| one.bytes * bytes[usize::from(one.of_keys)][way])
            })
        };
        passes.flat_map(of_pass).sum()
    }
}
