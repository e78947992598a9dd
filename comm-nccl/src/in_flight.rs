//! Batches whose requests are complete, and which the device has yet to run.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use comm_core::{CommResult, transport::Deadline};
use cudarc::driver::CudaEvent;

use crate::{buffer::OnAbort, session::Session};

/// An aborted kernel of NCCL may let its peer's finish with bytes that were never sent. So a rank puts
/// off its abort until the others have had time to hear of the failure, and to warn their own streams.
const GRACE: Duration = Duration::from_millis(300);

pub(crate) struct InFlight {
    /// The oldest first.
    batches: VecDeque<Issued>,
    /// Of the oldest.
    deadline: Deadline,
    /// Whether there are any, for a rank that is leaving.
    is_busy: Arc<AtomicBool>,
}

struct Issued {
    done: CudaEvent,
    on_abort: Vec<OnAbort>,
}

impl InFlight {
    pub(crate) fn new(is_busy: Arc<AtomicBool>) -> Self {
        Self { batches: VecDeque::new(), deadline: Deadline::default(), is_busy }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Adds the batch that the session has just issued.
    pub(crate) fn push(&mut self, session: &Session, on_abort: Vec<OnAbort>) -> CommResult<()> {
        self.batches.push_back(Issued { done: session.mark()?, on_abort });
        self.is_busy.store(true, Ordering::Release);
        Ok(())
    }

    /// Forgets those that are done, and fails if the oldest of the rest is overdue. It does not wait.
    pub(crate) fn poll(&mut self, session: &Session) -> CommResult<()> {
        while let Some(oldest) = self.batches.front() {
            if !session.has_reached(&oldest.done)? {
                return session.check_deadline("finish a transfer", &mut self.deadline);
            }
            self.batches.pop_front();
            self.deadline = Deadline::default();
            session.report_progress();
        }
        self.is_busy.store(false, Ordering::Release);
        Ok(())
    }

    /// Tells the owners of the unfinished transfers that an abort is coming.
    pub(crate) fn abandon(self) {
        if !self.batches.is_empty() {
            self.batches.into_iter().flat_map(|batch| batch.on_abort).for_each(|warn| warn());
            thread::sleep(GRACE);
        }
        self.is_busy.store(false, Ordering::Release);
    }
}
