//! The seeds of a job's calls with dropout.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Mutex, MutexGuard, PoisonError},
};

use comm_core::{Collectives, CommError, Group};

use crate::{error::Result, spec::mix};

/// The seed that the next call's follows from, once there is one. It is the same on every rank.
pub(super) struct Seeds {
    state: Mutex<Option<u64>>,
    /// Data-parallel replicas may have the same state, but must not drop the same weights.
    replica: u64,
}

impl Seeds {
    pub(super) fn new(seed: Option<u64>) -> Self {
        Self { state: Mutex::new(seed), replica: 0 }
    }

    /// These seeds, for one of several replicas.
    pub(super) fn of_replica(&self, replica: usize) -> Self {
        let replica = if replica == 0 { self.replica } else { mix(self.replica, replica as u64) };
        Self { state: Mutex::new(self.current()), replica }
    }

    fn lock(&self) -> MutexGuard<'_, Option<u64>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn current(&self) -> Option<u64> {
        *self.lock()
    }

    pub(super) fn set(&self, seed: u64) {
        *self.lock() = Some(seed);
    }

    /// The seed of a call on which all ranks have agreed. If the job has none yet, rank 0 draws one.
    pub(super) fn next(&self, job: &Group) -> Result<u64> {
        let draw = || {
            let drawn = job.broadcast(vec![RandomState::new().hash_one(0)], 0)?.pop();
            drawn.ok_or_else(|| CommError::Serialization("rank 0 sent no seed".into()))
        };
        let seed = self.current().map_or_else(draw, Ok)?;
        self.set(mix(seed, 1));
        Ok(mix(seed, 0) ^ self.replica)
    }
}
