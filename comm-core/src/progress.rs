//! The record that a request shares with its transfers.

use std::{
    fmt,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    task::Waker,
};

use crate::{Batch, CommError, Message, batch::Entry};

pub(crate) enum Slot {
    Pending { peer: usize, verb: &'static str, tag: u64 },
    Done(Option<Message>),
    Failed(CommError),
    Dropped { peer: usize },
}

pub(crate) struct Progress {
    ledger: Mutex<Ledger>,
    settled: AtomicBool,
}

struct Ledger {
    slots: Vec<Slot>,
    pending: usize,
    waker: Option<Waker>,
}

impl Progress {
    pub(crate) fn track(batch: &Batch) -> (Arc<Self>, Vec<Completion>) {
        let slot = |&(peer, ref entry): &(usize, Entry)| match entry {
            Entry::Send { message, .. } => {
                Slot::Pending { peer, verb: "receive", tag: message.descriptor().tag() }
            }
            Entry::Recv { tag, .. } => Slot::Pending { peer, verb: "send", tag: *tag },
        };
        let slots: Vec<_> = batch.entries.iter().map(slot).collect();
        let pending = slots.len();
        let ledger = Mutex::new(Ledger { slots, pending, waker: None });
        let progress = Arc::new(Self { ledger, settled: AtomicBool::new(pending == 0) });
        let completions = (batch.entries.iter().enumerate())
            .map(|(index, &(peer, _))| Completion { progress: Some(progress.clone()), index, peer })
            .collect();
        (progress, completions)
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_settled(&self) -> bool {
        // Pairs with the release in `record`.
        self.settled.load(Ordering::Acquire)
    }

    pub(crate) fn wake_later(&self, waker: &Waker) {
        self.ledger().waker = Some(waker.clone());
    }

    pub(crate) fn take_slots(&self) -> Vec<Slot> {
        let mut slots = std::mem::take(&mut self.ledger().slots);
        // A transfer that went wrong explains those that are still pending, not the reverse.
        if slots.iter().any(|slot| matches!(slot, Slot::Dropped { .. })) {
            slots.retain(|slot| !matches!(slot, Slot::Pending { .. }));
        }
        slots
    }

    fn record(&self, index: usize, outcome: Slot) {
        let mut ledger = self.ledger();
        ledger.pending -= 1;
        let settled = ledger.pending == 0 || !matches!(outcome, Slot::Done(_));
        if let Some(slot) = ledger.slots.get_mut(index) {
            *slot = outcome;
        }
        if settled {
            self.settled.store(true, Ordering::Release);
            let waker = ledger.waker.take();
            drop(ledger);
            waker.into_iter().for_each(Waker::wake);
        }
    }
}

/// A transfer's way to wake its request. Dropping it fails the request, so none is forgotten.
pub struct Completion {
    progress: Option<Arc<Progress>>,
    index: usize,
    peer: usize,
}

impl Completion {
    /// Marks a send as complete. Drop its message first, so that the sender can reuse the memory.
    pub fn sent(mut self) {
        self.record(Slot::Done(None));
    }

    pub(crate) fn received(mut self, message: Message) {
        self.record(Slot::Done(Some(message)));
    }

    pub(crate) fn fail(mut self, error: CommError) {
        self.record(Slot::Failed(error));
    }

    fn record(&mut self, outcome: Slot) {
        if let Some(progress) = self.progress.take() {
            progress.record(self.index, outcome);
        }
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        self.record(Slot::Dropped { peer: self.peer });
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").field("peer", &self.peer).finish_non_exhaustive()
    }
}
