//! What a rank has done, as running totals and as `tracing` spans.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use tracing::{Span, trace_span};

/// What a rank has done since it was built. It can be read during a call, to show progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Visible query-key pairs computed, over all heads, in forward and backward passes.
    pub pairs: u64,
    /// Bytes of tensors that attention has sent.
    pub bytes_sent: u64,
    /// Time spent in kernels. A GPU's kernels only join its queue, so there it is the time to launch them.
    pub compute: Duration,
    /// Time spent waiting for other ranks, within calls.
    pub wait: Duration,
}

/// Other threads may read them during a call.
#[derive(Debug, Default)]
pub(crate) struct Counters {
    /// Every span names it.
    rank: usize,
    pairs: AtomicU64,
    bytes_sent: AtomicU64,
    compute_nanos: AtomicU64,
    wait_nanos: AtomicU64,
}

impl Counters {
    pub(crate) fn new(rank: usize) -> Self {
        Self { rank, ..Self::default() }
    }

    pub(crate) fn stats(&self) -> Stats {
        let [compute, wait] = [&self.compute_nanos, &self.wait_nanos]
            .map(|nanos| Duration::from_nanos(nanos.load(Relaxed)));
        let [pairs, bytes_sent] = [&self.pairs, &self.bytes_sent].map(|count| count.load(Relaxed));
        Stats { pairs, bytes_sent, compute, wait }
    }

    pub(super) fn add_pairs(&self, pairs: u64) {
        self.pairs.fetch_add(pairs, Relaxed);
    }

    /// Counts a batch that is being posted. The span is to be kept until the batch has been waited for.
    pub(super) fn transferring(&self, sent: usize, received: usize) -> Span {
        self.bytes_sent.fetch_add(sent as u64, Relaxed);
        match sent + received {
            0 => Span::none(),
            _ => trace_span!("transfer", rank = self.rank, sent, received),
        }
    }

    /// Runs `work`, which copies rows to or from the buffers of a transfer.
    pub(super) fn packing<T>(&self, work: impl FnOnce() -> T) -> T {
        trace_span!("pack", rank = self.rank).in_scope(work)
    }

    /// Runs `work`, and counts its time as spent in a kernel.
    pub(crate) fn computing<T>(&self, work: impl FnOnce() -> T) -> T {
        trace_span!("compute", rank = self.rank).in_scope(|| timed(&self.compute_nanos, work))
    }

    /// Runs `wait`, and counts its time as spent waiting for peers.
    pub(crate) fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        trace_span!("wait", rank = self.rank).in_scope(|| timed(&self.wait_nanos, wait))
    }
}

fn timed<T>(nanos: &AtomicU64, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let outcome = work();
    nanos.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    outcome
}
