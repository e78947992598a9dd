//! Choosing between the queue and a single copy for payloads that fit the caches.
//!
//! Neither is always faster. The queue wins between cores that share a cache and loses by half
//! between others, and a rank may be moved to another core at any time. So both ways are timed as
//! the job runs.

use std::time::Duration;

/// In each period of this many sends, two take the way that seems slower, to keep its time up to
/// date. It takes two, since the first may find the caches as the other way has left them.
const PERIOD: u32 = 256;

#[derive(Default)]
pub(super) struct Costs {
    sends: u32,
    /// The cost of the sender's copy into the queue. The receiver's copy out of it takes about as
    /// long.
    pub(super) queue: Cost,
    pub(super) single_copy: Cost,
}

/// The last two times for a byte, in seconds. They start at 0, so that each way is tried.
#[derive(Default)]
pub(super) struct Cost([f32; 2]);

impl Cost {
    pub(super) fn record(&mut self, bytes: usize, time: Duration) {
        self.0 = [self.0[1], time.as_secs_f32() / bytes.max(1) as f32];
    }

    /// The lesser, since a copy that was interrupted says nothing about the next.
    fn estimate(&self) -> f32 {
        self.0[0].min(self.0[1])
    }
}

impl Costs {
    /// Whether the next payload should go by a single copy.
    pub(super) fn choose_single_copy(&mut self) -> bool {
        let is_trial = self.sends >= PERIOD - 2;
        self.sends = (self.sends + 1) % PERIOD;
        (self.single_copy.estimate() <= 2.0 * self.queue.estimate()) != is_trial
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a period's sends are single copies, where one takes 8 µs.
    fn single_copies(costs: &mut Costs, queue_micros: u64) -> usize {
        let mut send = || {
            let is_single = costs.choose_single_copy();
            match is_single {
                true => costs.single_copy.record(1 << 16, Duration::from_micros(8)),
                false => costs.queue.record(1 << 16, Duration::from_micros(queue_micros)),
            }
            is_single
        };
        (0..PERIOD).filter(|_| send()).count()
    }

    #[test]
    fn the_faster_way_is_taken_and_a_change_is_noticed_either_way() {
        let mut costs = Costs::default();
        for (queue_micros, expected) in [(9, 254), (3, 2), (9, 254)] {
            single_copies(&mut costs, queue_micros);
            assert_eq!(single_copies(&mut costs, queue_micros), expected);
        }
    }
}
