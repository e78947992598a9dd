use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::Transport;
use crate::{
    CommError, Limits,
    transfer::{Inbox, Transfer, defer_wakes},
};

/// The transport of a job with one rank, which can only talk to itself.
pub(crate) struct Solo {
    inbox: Mutex<Inbox>,
    failure: OnceLock<CommError>,
}

impl Solo {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self { inbox: Mutex::new(Inbox::new(0, limits)), failure: OnceLock::new() }
    }

    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Transport for Solo {
    fn name(&self) -> &'static str {
        "solo"
    }

    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        1
    }

    fn post(&self, batch: Vec<Transfer>) {
        for transfer in batch {
            let outcome = defer_wakes(|| self.inbox().post(0, transfer));
            if let Some(error) = outcome.err().or_else(|| self.failure()) {
                self.abort(error);
            }
        }
    }

    fn abort(&self, error: CommError) {
        self.failure.get_or_init(|| error);
        defer_wakes(|| self.inbox().clear());
    }

    fn may_borrow(&self) -> bool {
        true
    }

    fn failure(&self) -> Option<CommError> {
        self.failure.get().cloned()
    }
}
