//! How transfers report their outcomes to the request that waits for them.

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

/// What an unfinished transfer waits for, as the error at the deadline will say it.
pub(crate) struct Pending {
    pub(crate) peer: usize,
    /// What the peer has yet to do: `send` or `receive`.
    pub(crate) verb: &'static str,
    pub(crate) tag: u64,
}

/// The state of one transfer of a batch.
pub(crate) enum Slot {
    Pending(Pending),
    Done(Option<Message>),
    Failed(Box<CommError>),
    Dropped { peer: usize },
}

impl Slot {
    pub(crate) fn pending(peer: usize, entry: &Entry) -> Self {
        match entry {
            Entry::Send { message, .. } => {
                Self::Pending(Pending { peer, verb: "receive", tag: message.descriptor().tag() })
            }
            Entry::Recv { tag, .. } => Self::Pending(Pending { peer, verb: "send", tag: *tag }),
        }
    }
}

type Slots = SmallVec<[Slot; 2]>;

/// A batch is settled once all its transfers are done, or any has failed.
pub(crate) struct BatchStatus {
    outcomes: Mutex<Outcomes>,
    settled: AtomicBool,
}

struct Outcomes {
    slots: Slots,
    pending: usize,
    waker: Option<Waker>,
}

impl BatchStatus {
    pub(crate) fn new(slots: impl Iterator<Item = Slot>) -> Self {
        let slots: Slots = slots.collect();
        let pending = slots.len();
        let outcomes = Mutex::new(Outcomes { slots, pending, waker: None });
        Self { outcomes, settled: AtomicBool::new(pending == 0) }
    }

    fn outcomes(&self) -> MutexGuard<'_, Outcomes> {
        self.outcomes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_settled(&self) -> bool {
        // Pairs with the release in `record`.
        self.settled.load(Ordering::Acquire)
    }

    pub(crate) fn wake_later(&self, waker: &Waker) {
        self.outcomes().waker = Some(waker.clone());
    }

    /// The peers of the transfers that are not yet complete.
    pub(crate) fn awaited(&self) -> SmallVec<[usize; 2]> {
        let peer = |slot: &Slot| match slot {
            Slot::Pending(pending) => Some(pending.peer),
            _ => None,
        };
        self.outcomes().slots.iter().filter_map(peer).collect()
    }

    pub(crate) fn take_slots(&self) -> Slots {
        std::mem::take(&mut self.outcomes().slots)
    }

    fn record(&self, index: usize, outcome: Slot) {
        let mut outcomes = self.outcomes();
        outcomes.pending -= 1;
        let settled = outcomes.pending == 0 || !matches!(outcome, Slot::Done(_));
        if let Some(slot) = outcomes.slots.get_mut(index) {
            *slot = outcome;
        }
        if settled {
            self.settled.store(true, Ordering::Release);
            let waker = outcomes.waker.take();
            drop(outcomes);
            waker.into_iter().for_each(wake);
        }
    }
}

#[derive(Clone, Copy)]
struct Deferring {
    /// How many calls of `defer_wakes` this thread is in.
    depth: usize,
    /// Whether `DEFERRED` holds a waker.
    any: bool,
}

thread_local! {
    static DEFERRING: Cell<Deferring> = const { Cell::new(Deferring { depth: 0, any: false }) };
    static DEFERRED: RefCell<Vec<Waker>> = const { RefCell::new(Vec::new()) };
}

fn wake(waker: Waker) {
    let depth = DEFERRING.get().depth;
    if depth > 0 && DEFERRED.try_with(|all| all.borrow_mut().push(waker.clone())).is_ok() {
        return DEFERRING.set(Deferring { depth, any: true });
    }
    waker.wake();
}

/// Runs `work`, and only then wakes the requests that it has settled. A waker may post at once, so
/// a transport that completes transfers under a lock takes and frees that lock within `work`.
pub fn defer_wakes<T>(work: impl FnOnce() -> T) -> T {
    struct Scope;
    impl Drop for Scope {
        fn drop(&mut self) {
            let Deferring { depth, any } = DEFERRING.get();
            DEFERRING.set(Deferring { depth: depth - 1, any: any && depth > 1 });
            if any && depth == 1 {
                DEFERRED.take().into_iter().for_each(Waker::wake);
            }
        }
    }
    let outer = DEFERRING.get();
    DEFERRING.set(Deferring { depth: outer.depth + 1, ..outer });
    let _scope = Scope;
    work()
}

/// A transfer's way to wake its request. Dropping it fails the request, so none is forgotten.
pub struct Completion {
    status: Option<Arc<BatchStatus>>,
    index: usize,
    peer: usize,
}

impl Completion {
    pub(crate) fn new(status: Arc<BatchStatus>, index: usize, peer: usize) -> Self {
        Self { status: Some(status), index, peer }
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
        if let Some(status) = self.status.take() {
            status.record(self.index, outcome);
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
