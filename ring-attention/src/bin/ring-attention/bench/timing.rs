//! Timing the calls of one rank.

use std::time::Instant;

use ring_attention_engine::{
    Rank,
    comm_core::{Collectives, Communicator},
};

use crate::{
    failure::Result,
    job::{Computed, Job},
    table,
};

/// Where the time of a call went on one rank, in seconds.
#[derive(Clone, Copy)]
pub(super) struct RankTime {
    /// From the barrier before the call until this rank's results are ready.
    pub(super) seconds: f64,
    pub(super) compute: f64,
    pub(super) wait: f64,
}

impl RankTime {
    fn figures(self) -> [f64; 3] {
        [self.seconds, self.compute, self.wait]
    }
}

struct Call {
    /// From barrier to barrier, and so until the slowest rank is done.
    seconds: f64,
    own: RankTime,
}

/// One rank's timed calls, of which there is at least one.
pub(super) struct Timings {
    calls: Vec<Call>,
    /// By this rank, in one call.
    pub(super) bytes_sent: u64,
}

/// The call of median length. Of an even number, it is the mean of the middle two.
pub(super) struct Median {
    pub(super) seconds: f64,
    /// Only rank 0 has them.
    pub(super) ranks: Vec<RankTime>,
}

impl Timings {
    /// Collective. Times so many calls after one to warm up, and returns the results of the last too.
    pub(super) fn measure<'a>(
        engine: &Rank,
        job: &dyn Job<'a>,
        calls: usize,
    ) -> Result<(Self, Computed<'a>)> {
        let mut timings = Self { calls: Vec::new(), bytes_sent: 0 };
        let mut computed = job.compute()?;
        for _ in 0..calls {
            drop(computed);
            engine.barrier()?;
            let (before, start) = (engine.stats(), Instant::now());
            computed = job.compute()?;
            let own_seconds = start.elapsed().as_secs_f64();
            engine.barrier()?;
            let (seconds, after) = (start.elapsed().as_secs_f64(), engine.stats());
            let own = RankTime {
                seconds: own_seconds,
                compute: (after.compute - before.compute).as_secs_f64(),
                wait: (after.wait - before.wait).as_secs_f64(),
            };
            timings.calls.push(Call { seconds, own });
            timings.bytes_sent = after.bytes_sent - before.bytes_sent;
        }
        Ok((timings, computed))
    }

    /// The most that this rank waited within one call.
    pub(super) fn longest_wait(&self) -> f64 {
        self.calls.iter().map(|call| call.own.wait).fold(0.0, f64::max)
    }

    /// Collective. Rank 0's clock picks the median, so that all ranks report the same call.
    pub(super) fn median(&self, engine: &Rank) -> Result<Median> {
        let count = self.calls.len();
        let mut by_length: Vec<_> = (0..count).collect();
        by_length.sort_by(|&a, &b| self.calls[a].seconds.total_cmp(&self.calls[b].seconds));
        let middle = [(count - 1) / 2, count / 2].map(|place| by_length[place] as u64);
        let middle = engine.broadcast(middle.to_vec(), 0)?;
        let middle = || middle.iter().filter_map(|&number| self.calls.get(number as usize));

        let own = table::mean(&middle().map(|call| call.own.figures()).collect::<Vec<_>>());
        let all = engine.gather(own.to_vec(), 0)?.unwrap_or_default().concat();
        let rank = |&[seconds, compute, wait]: &[f64; 3]| RankTime { seconds, compute, wait };
        Ok(Median {
            seconds: middle().map(|call| call.seconds / 2.0).sum(),
            ranks: all.as_chunks().0.iter().map(rank).collect(),
        })
    }
}
