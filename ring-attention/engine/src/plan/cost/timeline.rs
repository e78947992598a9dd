//! The heart of the cost model: simulates a call, stage by stage, for the ranks that a survey
//! follows.

use std::ops::Range;

use super::{
    call_shape::{Exchange, Exchanges, KeyBytes},
    model::Model,
    survey::{Load, Sample, Survey},
};
use crate::{
    plan::{Lengths, Method, Plan, Round, ulysses::Reach},
    spec::{Dimensions, Strategy},
};

/// The fixed cost of a query's work on one K/V block, counted in query-key pairs. It covers the
/// partly masked edge of its tile, and the loading and storing of its running state.
const PAIRS_PER_VISIT: f64 = 32.0;
/// How many forward passes a backward pass costs.
const BACKWARD: f64 = 2.5;
/// The time that a rank spends on receiving a byte, in reads of a byte from memory.
const READS_TO_RECEIVE: f64 = 2.0;
/// The time to copy a byte into a new array, in the same unit.
const READS_TO_REARRANGE: f64 = 6.0;
/// The share of a latency that each further message of a batch adds.
const PER_MESSAGE: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Activity {
    /// Attention on the keys that this rank owns.
    Compute(usize),
    Transfer,
}

#[derive(Clone, Debug)]
pub(super) struct Phase {
    pub(super) activity: Activity,
    /// In seconds from the start of the call.
    pub(super) time: Range<f64>,
}

/// What one rank or Ulysses group does over time.
#[derive(Clone, Debug)]
pub(super) struct Track {
    pub(super) ranks: Range<usize>,
    pub(super) phases: Vec<Phase>,
    now: f64,
}

impl Track {
    /// Records a phase, unless it takes no time, and returns the time at which it ends.
    fn record(&mut self, activity: Activity, start: f64, seconds: f64) -> f64 {
        if seconds > 0.0 {
            self.phases.push(Phase { activity, time: start..start + seconds });
        }
        start + seconds
    }
}

/// The simulation of one call by one method. A Ulysses group goes at the pace of its member with
/// the most heads.
pub(super) struct Timeline<'a> {
    model: &'a Model<'a>,
    method: Method,
    followed: Vec<Sample>,
    /// The queries and the keys of all ranks.
    lengths: Lengths,
    /// The sizes of the work of the member with the most heads.
    share: Dimensions,
    pub(super) tracks: Vec<Track>,
}

impl<'a> Timeline<'a> {
    pub(super) fn new(model: &'a Model<'a>, survey: &Survey, method: Method) -> Self {
        let (followed, lengths) = (survey.samples(method), survey.partitions.lengths());
        let (dims, groups) = (&model.call.dims, model.cluster.ranks() / method.ulysses);
        let [queries, keys] = [lengths.queries, lengths.keys].map(|all| all.div_ceil(groups));
        let queries = if method.strategy == Strategy::PassQ { lengths.queries } else { queries };
        let shares = (0..method.ulysses).map(|member| method.share(dims, member));
        let most = shares.max_by_key(|share| share.heads.len());
        let share = most.map_or(*dims, |share| share.dims(dims, Lengths { queries, keys }));
        let track =
            |sample: &Sample| Track { ranks: sample.ranks.clone(), phases: Vec::new(), now: 0.0 };
        let tracks = followed.iter().map(track).collect();

        let mut timeline = Self { model, method, followed, lengths, share, tracks };
        for backward in [false, true].into_iter().filter(|&back| !back || model.call.backward) {
            let Exchanges { before, after } = model.call.exchanges(method, backward);
            // Each pass starts with a barrier, in which the ranks compare their signatures.
            timeline.rounds(0.0);
            timeline.all_to_all(&before, model.call.dense_bytes as f64);
            timeline.schedule(backward);
            timeline.all_to_all(&after, 0.0);
        }
        timeline
    }

    pub(super) fn seconds(&self) -> f64 {
        self.tracks.iter().map(|track| track.now).fold(0.0, f64::max)
    }

    /// About the most memory that a rank needs besides its own tensors.
    pub(super) fn working_bytes(&self) -> f64 {
        let ranks = self.model.cluster.ranks();
        let at_once = 2 * self.method.steps_per_stage(ranks / self.method.ulysses);
        let of_sample = |sample: &Sample| {
            let stages = sample.loads[1..].chunks(at_once);
            let most =
                stages.map(|loads| loads.iter().map(|load| load.rows).sum()).fold(0.0, f64::max);
            // In the first stage a rank also holds its own rows, packed for sending. They are about
            // as many as those that it takes from others.
            let first: f64 = sample.loads[1..].iter().take(at_once / 2).map(|load| load.rows).sum();
            most.max(first + first.min(self.share.keys as f64))
        };
        let buffered = self.followed.iter().map(of_sample).fold(0.0, f64::max);
        self.model.call.working_bytes(
            self.method,
            self.lengths,
            &self.share,
            buffered,
            self.model.cluster,
        )
    }

    /// Simulates rounds of doubling reach among all ranks, which carry `bytes` for each query. With
    /// no bytes, that is a barrier.
    fn rounds(&mut self, bytes: f64) {
        let (cluster, queries) = (self.model.cluster, self.lengths.queries);
        let ranks = cluster.ranks();
        let round = |Reach { distance, holders }| {
            let bytes = bytes * (holders * queries).div_ceil(ranks) as f64;
            let delays = (0..ranks).map(|rank| cluster.between(rank, rank + distance));
            let slowest =
                delays.map(|delay| delay.latency + bytes * delay.per_byte).fold(0.0, f64::max);
            slowest + 2.0 * bytes * READS_TO_REARRANGE / cluster.rates.memory_bandwidth
        };
        let (start, seconds) = (self.seconds(), Round::reaches(ranks).map(round).sum());
        for track in &mut self.tracks {
            track.now = track.record(Activity::Transfer, start, seconds);
        }
    }

    /// Simulates the all-to-all of each array, or its rounds under pass-q. The first array takes
    /// along `dense` more bytes for each query, for a bias and a dense mask.
    fn all_to_all(&mut self, exchanges: &[Exchange], dense: f64) {
        let (cluster, share) = (self.model.cluster, self.share);
        for (number, exchange) in exchanges.iter().enumerate() {
            let dense = if number == 0 { dense / self.method.ulysses as f64 } else { 0.0 };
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
            let copying = bytes * READS_TO_REARRANGE / cluster.rates.memory_bandwidth;
            for track in &mut self.tracks {
                let Range { start: first, end } = track.ranks;
                let messages =
                    (first + 1..end).map(|other| (other, bytes / self.method.ulysses as f64));
                let seconds = copying + self.model.transfer(first, messages, 1);
                track.now = track.record(Activity::Transfer, track.now, seconds);
            }
        }
    }

    /// Simulates the ring schedule. In each stage a rank computes while it receives the next
    /// stage's K/V blocks and the previous stage's gradients. Those transfers start once every rank
    /// has begun the stage.
    fn schedule(&mut self, backward: bool) {
        let (model, share, ranks) = (self.model, self.share, self.model.cluster.ranks());
        let chunks = model.call.chunks(
            &share,
            Plan::bulk(self.method, ranks, self.lengths),
            &model.cluster.rates,
        );
        let per_stage = self.method.steps_per_stage(ranks / self.method.ulysses);
        let stages = 1 + (self.followed[0].loads.len() - 1).div_ceil(per_stage);
        let extra = backward && stages > 1;

        let KeyBytes { stored, gradient } = model.call.key_bytes();
        let [key, gradient] = [stored, gradient].map(|bytes| bytes * share.all_kv_heads() as f64);
        let flops =
            2.0 * (share.batch * share.heads) as f64 * (share.head_dim + share.value_dim) as f64;
        let per_pair = flops * if backward { BACKWARD } else { 1.0 }
            / model.cluster.rates.flops_in(model.call.precision);
        let per_read = model.cluster.rates.memory_bandwidth.recip();
        let compute = |load: &Load| {
            (load.pairs + PAIRS_PER_VISIT * load.visits) * per_pair + load.rows * key * per_read
        };

        for stage in 0..stages + usize::from(extra) {
            let begun = self.seconds();
            for (sample, track) in self.followed.iter().zip(&mut self.tracks) {
                let borrowed = |stage: usize| {
                    let loads = || sample.loads[1..].chunks(per_stage).nth(stage.checked_sub(1)?);
                    loads().unwrap_or_default().iter().filter(|load| load.rows > 0.0)
                };
                let returning = borrowed(stage.saturating_sub(1)).filter(|_| backward);
                let messages = (borrowed(stage + 1).map(|load| (load.owner, load.rows * key)))
                    .chain(returning.map(|load| (load.owner, load.rows * gradient)));
                let received: f64 = messages.clone().map(|(_, bytes)| bytes).sum();
                let seconds = model.transfer(sample.ranks.start, messages, chunks);
                let arrival = if seconds > 0.0 {
                    track.record(Activity::Transfer, begun, seconds)
                } else {
                    0.0
                };

                let own = sample.loads[..1].iter().filter(|_| stage == 0 || stage == stages);
                let own = own.map(|load| (load, if extra { 0.5 } else { 1.0 }));
                for (load, part) in own.chain(borrowed(stage).map(|load| (load, 1.0))) {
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
    /// The seconds that `rank` takes to receive `messages`, each `(peer, bytes)`, when they are
    /// spread over `batches` batches that each pay the latency.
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
