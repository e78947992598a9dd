//! The cost model proper: plays a job through, on paper, for the ranks of a survey.

use std::ops::Range;

use super::{
    Model,
    survey::{Lane, Load, Survey},
    workload::Exchange,
};
use crate::{
    Dimensions,
    plan::{Plan, Round},
    strategy::{Method, Strategy},
};

/// The pairs that cost as much as a query's taking up a block: its tile's ragged edge, and the loading
/// and storing of its state.
const PAIRS_PER_VISIT: f64 = 32.0;
/// How many forward passes a backward pass costs.
const BACKWARD: f64 = 2.5;
/// How many reads of memory it costs the rank to receive a byte, and to put one in a new array.
const READS_TO_RECEIVE: f64 = 2.0;
const READS_TO_POOL: f64 = 6.0;
/// The share of a latency that each further message of a batch adds.
const PER_MESSAGE: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Activity {
    /// On the keys of this rank.
    Compute(usize),
    Transfer,
}

#[derive(Clone, Debug)]
pub(super) struct Track {
    pub(super) ranks: Range<usize>,
    /// In seconds from the start.
    pub(super) phases: Vec<(Activity, Range<f64>)>,
    now: f64,
}

impl Track {
    /// Returns its end.
    fn record(&mut self, activity: Activity, start: f64, seconds: f64) -> f64 {
        if seconds > 0.0 {
            self.phases.push((activity, start..start + seconds));
        }
        start + seconds
    }
}

/// One job by one method. A team goes at the pace of its member with the most heads.
pub(super) struct Timeline<'a> {
    model: &'a Model<'a>,
    method: Method,
    lanes: Vec<Lane>,
    /// The queries and the keys of all ranks.
    lengths: [usize; 2],
    /// Of that member.
    share: Dimensions,
    pub(super) tracks: Vec<Track>,
}

impl<'a> Timeline<'a> {
    pub(super) fn new(model: &'a Model<'a>, survey: &Survey, method: Method) -> Self {
        let (lanes, lengths) =
            (survey.lanes(method), survey.deals.each_ref().map(|deal| deal.tokens));
        let (dims, teams) = (&model.demand.dims, model.cluster.ranks() / method.team);
        let [queries, keys] = lengths.map(|all| all.div_ceil(teams));
        let queries = if method.strategy == Strategy::PassQ { lengths[0] } else { queries };
        let shares = (0..method.team).map(|member| method.share(dims, member));
        let most = shares.max_by_key(|share| share.heads.len());
        let share = most.map_or(*dims, |share| share.dims(dims, [queries, keys]));
        let track = |lane: &Lane| Track { ranks: lane.ranks.clone(), phases: Vec::new(), now: 0.0 };
        let tracks = lanes.iter().map(track).collect();

        let mut timeline = Self { model, method, lanes, lengths, share, tracks };
        for backward in [false, true].into_iter().filter(|&back| !back || model.demand.backward) {
            let [inward, outward] = model.demand.exchanges(method, backward);
            timeline.rounds(0.0);
            timeline.pool(&inward, model.demand.dense_bytes as f64);
            timeline.tour(backward);
            timeline.pool(&outward, 0.0);
        }
        timeline
    }

    pub(super) fn seconds(&self) -> f64 {
        self.tracks.iter().map(|track| track.now).fold(0.0, f64::max)
    }

    /// About the most memory that a rank needs besides its own tensors.
    pub(super) fn working_bytes(&self) -> f64 {
        let ranks = self.model.cluster.ranks();
        let at_once = 2 * self.method.steps_per_turn(ranks / self.method.team);
        let of_lane = |lane: &Lane| {
            let turns = lane.loads[1..].chunks(at_once);
            turns.map(|loads| loads.iter().map(|load| load.rows).sum()).fold(0.0, f64::max)
        };
        let borrowed = self.lanes.iter().map(of_lane).fold(0.0, f64::max);
        self.model.demand.working_bytes(
            (self.method, ranks, self.lengths),
            &self.share,
            borrowed,
            &self.model.cluster.rates,
        )
    }

    /// All ranks meet, in rounds that carry so many bytes for each query.
    fn rounds(&mut self, bytes: f64) {
        let (cluster, queries) = (self.model.cluster, self.lengths[0]);
        let ranks = cluster.ranks();
        let round = |(distance, holders): (usize, usize)| {
            let bytes = bytes * (holders * queries).div_ceil(ranks) as f64;
            let delays = (0..ranks).map(|rank| cluster.between(rank, rank + distance));
            let slowest =
                delays.map(|delay| delay.latency + bytes * delay.per_byte).fold(0.0, f64::max);
            slowest + 2.0 * bytes * READS_TO_POOL / cluster.rates.memory_bandwidth
        };
        let (start, seconds) = (self.seconds(), Round::reaches(ranks).map(round).sum());
        for track in &mut self.tracks {
            track.now = track.record(Activity::Transfer, start, seconds);
        }
    }

    /// Pools some arrays or takes them back, with `dense` more bytes for each query.
    fn pool(&mut self, exchanges: &[Exchange], dense: f64) {
        let (cluster, share) = (self.model.cluster, self.share);
        for (number, exchange) in exchanges.iter().enumerate() {
            let dense = if number == 0 { dense / self.method.team as f64 } else { 0.0 };
            let (heads, rows) = match exchange.of_keys {
                true => (share.kv_heads, share.keys),
                false => (share.heads, share.queries),
            };
            let per_row = heads as f64 * exchange.bytes + dense;
            if self.method.strategy == Strategy::PassQ {
                self.rounds(per_row);
                continue;
            }
            let bytes = per_row * rows as f64;
            let copying = bytes * READS_TO_POOL / cluster.rates.memory_bandwidth;
            for track in &mut self.tracks {
                let Range { start: first, end } = track.ranks;
                let messages =
                    (first + 1..end).map(|other| (other, bytes / self.method.team as f64));
                let seconds = copying + self.model.transfer(first, messages, 1);
                track.now = track.record(Activity::Transfer, track.now, seconds);
            }
        }
    }

    /// In each turn a rank computes while the next turn's blocks arrive, and the last one's gradients.
    /// They set out once every rank has begun the turn.
    fn tour(&mut self, backward: bool) {
        let (model, share, ranks) = (self.model, self.share, self.model.cluster.ranks());
        let pieces = model.demand.pieces(
            &share,
            Plan::bulk(self.method, ranks, self.lengths),
            &model.cluster.rates,
        );
        let per_turn = self.method.steps_per_turn(ranks / self.method.team);
        let turns = 1 + (self.lanes[0].loads.len() - 1).div_ceil(per_turn);
        let extra = backward && turns > 1;

        let [key, gradient] = model.demand.key_bytes().map(|bytes| bytes * share.units() as f64);
        let flops =
            2.0 * (share.batch * share.heads) as f64 * (share.head_dim + share.value_dim) as f64;
        let per_pair = flops * if backward { BACKWARD } else { 1.0 } / model.cluster.rates.flops;
        let per_read = model.cluster.rates.memory_bandwidth.recip();
        let compute = |load: &Load| {
            (load.pairs + PAIRS_PER_VISIT * load.visits) * per_pair + load.rows * key * per_read
        };

        for turn in 0..turns + usize::from(extra) {
            let begun = self.seconds();
            for (lane, track) in self.lanes.iter().zip(&mut self.tracks) {
                let borrowed = |turn: usize| {
                    let loads = || lane.loads[1..].chunks(per_turn).nth(turn.checked_sub(1)?);
                    loads().unwrap_or_default().iter().filter(|load| load.rows > 0.0)
                };
                let returning = borrowed(turn.saturating_sub(1)).filter(|_| backward);
                let messages = (borrowed(turn + 1).map(|load| (load.owner, load.rows * key)))
                    .chain(returning.map(|load| (load.owner, load.rows * gradient)));
                let received: f64 = messages.clone().map(|(_, bytes)| bytes).sum();
                let seconds = model.transfer(lane.ranks.start, messages, pieces);
                let arrival = if seconds > 0.0 {
                    track.record(Activity::Transfer, begun, seconds)
                } else {
                    0.0
                };

                let own = lane.loads[..1].iter().filter(|_| turn == 0 || turn == turns);
                let own = own.map(|load| (load, if extra { 0.5 } else { 1.0 }));
                for (load, part) in own.chain(borrowed(turn).map(|load| (load, 1.0))) {
                    track.now = track.record(
                        Activity::Compute(load.owner),
                        track.now,
                        part * compute(load),
                    );
                }
                track.now = arrival.max(track.now + received * READS_TO_RECEIVE * per_read);
            }
        }
    }
}

impl Model<'_> {
    /// Seconds for `rank` to receive some bytes from each of some peers, in so many batches.
    fn transfer(
        &self,
        rank: usize,
        messages: impl Iterator<Item = (usize, f64)>,
        batches: usize,
    ) -> f64 {
        let (mut longest, mut latencies, mut flowing) = (0.0f64, 0.0, 0.0);
        for (peer, bytes) in messages {
            let delay = self.cluster.between(rank, peer);
            longest = longest.max(delay.latency);
            latencies += delay.latency;
            flowing += bytes * delay.per_byte;
        }
        batches as f64 * (longest + PER_MESSAGE * (latencies - longest)) + flowing
    }
}
