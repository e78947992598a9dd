//! The record that a request shares with its transfers.

use std::{
    cell::{Cell, RefCell},
    fmt,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    task::Waker,
};

use smallvec::SmallVec;

use crate::{CommError, Message, batch::Entry};

pub(crate) enum Slot {
    Pending { peer: usize, verb: &'static str, tag: u64 },
    Done(Option<Message>),
    Failed(Box<CommError>),
    Dropped { peer: usize },
}

impl Slot {
    pub(crate) fn pending(peer: usize, entry: &Entry) -> Self {
        match entry {
            Entry::Send { message, .. } => {
                Self::Pending { peer, verb: "receive", tag: message.descriptor().tag() }
            }
            Entry::Recv { tag, .. } => Self::Pending { peer, verb: "send", tag: *tag },
        }
    }
}

type Slots = SmallVec<[Slot; 2]>;

pub(crate) struct Progress {
    ledger: Mutex<Ledger>,
    settled: AtomicBool,
}

struct Ledger {
    slots: Slots,
    pending: usize,
    waker: Option<Waker>,
}

impl Progress {
    pub(crate) fn new(slots: impl Iterator<Item = Slot>) -> Self {
        let slots: Slots = slots.collect();
        let pending = slots.len();
        let ledger = Mutex::new(Ledger { slots, pending, waker: None });
        Self { ledger, settled: AtomicBool::new(pending == 0) }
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

    /// The peers of the transfers that are not yet complete.
    pub(crate) fn awaited(&self) -> SmallVec<[usize; 2]> {
        let peer = |slot: &Slot| match slot {
            Slot::Pending { peer, .. } => Some(*peer),
            _ => None,
        };
        self.ledger().slots.iter().filter_map(peer).collect()
    }

    pub(crate) fn take_slots(&self) -> Slots {
        std::mem::take(&mut self.ledger().slots)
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
            waker.into_iter().for_each(wake);
        }
    }
}

thread_local! {
    /// How many calls of `defer_wakes` this thread is in, and whether it has put a wake off.
    static DEFERRING: Cell<(usize, bool)> = const { Cell::new((0, false)) };
    static DEFERRED: RefCell<Vec<Waker>> = const { RefCell::new(Vec::new()) };
}

fn wake(waker: Waker) {
    let (depth, _) = DEFERRING.get();
    if depth > 0 && DEFERRED.try_with(|all| all.borrow_mut().push(waker.clone())).is_ok() {
        return DEFERRING.set((depth, true));
    }
    waker.wake();
}

/// Runs `work`, and only then wakes the requests that it has settled. A waker may post at once, so
/// a transport that completes transfers under a lock takes and frees that lock within `work`.
pub fn defer_wakes<T>(work: impl FnOnce() -> T) -> T {
    struct Scope;
    impl Drop for Scope {
        fn drop(&mut self) {
            let (depth, any) = DEFERRING.get();
            DEFERRING.set((depth - 1, any && depth > 1));
            if any && depth == 1 {
                DEFERRED.take().into_iter().for_each(Waker::wake);
            }
        }
    }
    DEFERRING.set((DEFERRING.get().0 + 1, DEFERRING.get().1));
    let _scope = Scope;
    work()
}

/// A transfer's way to wake its request. Dropping it fails the request, so none is forgotten.
pub struct Completion {
    progress: Option<Arc<Progress>>,
    index: usize,
    peer: usize,
}

impl Completion {
    pub(crate) fn new(progress: Arc<Progress>, index: usize, peer: usize) -> Self {
        Self { progress: Some(progress), index, peer }
    }

    /// Marks a send as complete. Drop its message first, so that the sender can reuse the memory.
    pub fn sent(mut self) {
        self.record(Slot::Done(None));
    }

    pub(crate) fn received(mut self, message: Message) {
        self.record(Slot::Done(Some(message)));
    }

    pub(crate) fn fail(mut self, error: CommError) {
        self.record(Slot::Failed(error.into()));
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
