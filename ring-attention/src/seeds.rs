//! The seeds of a job's calls with dropout.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Mutex, MutexGuard, PoisonError},
};

use comm_core::{Collectives, CommError, Group};

use crate::{Result, RingAttention, kernel::mix};

/// The seed that the next call's follows from, once there is one. It is the same on every rank.
pub(crate) struct Seeds(Mutex<Option<u64>>);

impl Seeds {
    pub(crate) fn new(seed: Option<u64>) -> Self {
        Self(Mutex::new(seed))
    }

    fn lock(&self) -> MutexGuard<'_, Option<u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn current(&self) -> Option<u64> {
        *self.lock()
    }

    /// The seed of a call on which all ranks have agreed. If the job has none yet, rank 0 draws one.
    pub(crate) fn next(&self, job: &Group) -> Result<u64> {
        let draw = || {
            let drawn = job.broadcast(vec![RandomState::new().hash_one(0)], 0)?.pop();
            drawn.ok_or_else(|| CommError::Serialization("rank 0 sent no seed".into()))
        };
        let seed = self.current().map_or_else(draw, Ok)?;
        *self.lock() = Some(mix(seed, 1));
        Ok(mix(seed, 0))
    }
}

impl RingAttention {
    /// The whole state of dropout, to save with a checkpoint. It is the same on every rank, and moves
    /// on with each call that drops weights. It is `None` until one is given or the first is drawn.
    pub fn seed(&self) -> Option<u64> {
        self.ring.seeds.current()
    }

    /// Goes on from a saved [`seed`](Self::seed), as [`Builder::seed`](crate::Builder::seed) does. Every
    /// rank must be given the same.
    pub fn set_seed(&self, seed: u64) {
        *self.ring.seeds.lock() = Some(seed);
    }
}
