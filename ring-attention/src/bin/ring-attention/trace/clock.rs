//! This process's clock, and how its readings become those of rank 0's.

use std::{sync::LazyLock, time::Instant};

use ring_attention_engine::{
    Rank,
    comm_core::{Communicator, Slices},
};

use crate::failure::Result;

/// Of so many round trips, the shortest is believed.
const ROUND_TRIPS: usize = 16;

/// Nanoseconds since this process first asked.
pub(super) fn now() -> i64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_nanos() as i64
}

/// How far rank 0's clock was ahead of this one, at one moment.
#[derive(Clone, Copy, Default)]
pub(super) struct Offset {
    /// The moment, by this clock.
    at: i64,
    ahead: i64,
}

impl Offset {
    /// Collective. Each rank in turn asks rank 0 for the time, and takes the answer to be from the middle
    /// of the round trip. That is wrong by half of the round trip at most.
    pub(super) fn measure(engine: &Rank) -> Result<Self> {
        let mut best = Self::default();
        if engine.rank() == 0 {
            for peer in 1..engine.world_size() {
                for _ in 0..ROUND_TRIPS {
                    engine.recv_slice(peer, &mut [0i64])?;
                    engine.send_slice(peer, &[now()])?;
                }
            }
            return Ok(best);
        }
        let mut shortest = i64::MAX;
        for _ in 0..ROUND_TRIPS {
            let (asked, mut answer) = (now(), [0i64]);
            engine.send_slice(0, &[0i64])?;
            engine.recv_slice(0, &mut answer)?;
            let round_trip = now() - asked;
            if round_trip < shortest {
                let at = asked + round_trip / 2;
                (shortest, best) = (round_trip, Self { at, ahead: answer[0].saturating_sub(at) });
            }
        }
        Ok(best)
    }
}

/// The offsets before and after the work. The clocks of two hosts run at slightly different rates, so
/// a reading between the two gets an offset between them.
pub(super) struct Alignment {
    pub(super) before: Offset,
    pub(super) after: Offset,
}

impl Alignment {
    /// What rank 0's clock read when this one read `own`.
    pub(super) fn apply(&self, own: i64) -> i64 {
        let Self { before, after } = self;
        let progress = (own - before.at) as f64 / (after.at - before.at).max(1) as f64;
        let drift = after.ahead.saturating_sub(before.ahead) as f64 * progress;
        own.saturating_add(before.ahead).saturating_add(drift as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_drifts_is_aligned_all_along() {
        let before = Offset { at: 1000, ahead: -500 };
        let alignment = Alignment { before, after: Offset { at: 9000, ahead: -420 } };
        assert_eq!([1000, 5000, 9000].map(|own| alignment.apply(own)), [500, 4540, 8580]);
    }
}
