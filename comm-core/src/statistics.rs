use std::sync::{
    Mutex, PoisonError,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// What one rank has moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Batches of transfers. A collective waits for each before it posts the next.
    pub steps: u64,
    /// Bytes of payload sent, with those by which ranks compare their calls.
    pub bytes_sent: u64,
    /// Bytes of payload received, likewise.
    pub bytes_received: u64,
}

/// How a barrier or a collective ran on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// Its name, such as `all-reduce`.
    pub operation: &'static str,
    /// `dissemination`, `doubling`, `tree`, `ring` or `direct`.
    pub algorithm: &'static str,
    /// The group's [backend](crate::Group::backend).
    pub transport: &'static str,
    /// What it moved.
    pub traffic: Traffic,
}

/// What one rank has done in one [group](crate::Group::statistics).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Barriers and collectives that have succeeded.
    pub calls: u64,
    /// The latest of them.
    pub last: Option<Call>,
    /// All traffic, that of plain sends and receives included.
    pub total: Traffic,
}

/// Counts the traffic of one stream.
#[derive(Default)]
pub(crate) struct Counters {
    steps: AtomicU64,
    bytes_sent: AtomicU64,
    bytes_received: AtomicU64,
}

impl Counters {
    pub(crate) fn sent(&self, steps: u64, bytes: usize) {
        self.steps.fetch_add(steps, Relaxed);
        self.bytes_sent.fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn received(&self, bytes: usize) {
        self.bytes_received.fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn read(&self) -> Traffic {
        Traffic {
            steps: self.steps.load(Relaxed),
            bytes_sent: self.bytes_sent.load(Relaxed),
            bytes_received: self.bytes_received.load(Relaxed),
        }
    }
}

impl Traffic {
    pub(crate) fn zip(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            steps: join(self.steps, other.steps),
            bytes_sent: join(self.bytes_sent, other.bytes_sent),
            bytes_received: join(self.bytes_received, other.bytes_received),
        }
    }
}

/// The calls of one group. The total of its traffic is kept apart, in [`Counters`], which need no
/// lock.
#[derive(Default)]
pub(crate) struct Log(Mutex<Statistics>);

impl Log {
    pub(crate) fn record(&self, call: Call) {
        let mut log = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        log.calls += 1;
        log.last = Some(call);
    }

    pub(crate) fn with_total(&self, total: Traffic) -> Statistics {
        Statistics { total, ..*self.0.lock().unwrap_or_else(PoisonError::into_inner) }
    }
}
