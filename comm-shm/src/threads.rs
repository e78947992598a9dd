//! The transport between threads.
//!
//! A thread that has an event for a rank handles it in that rank's inbox. If another thread is there,
//! it leaves the event in a channel, which that thread empties before it goes. So transfers need no
//! thread of their own, and a thread that posts never waits for a lock while another copies a
//! payload.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{
        Arc, Mutex, OnceLock, PoisonError, TryLockError,
        atomic::{Ordering, fence},
    },
    time::Instant,
};

use comm_core::{
    CommError, Limits,
    transport::{Inbox, Transfer, Transport, defer_wakes},
};
use crossbeam_channel::{Receiver, Sender};

enum Event {
    Posted { poster: usize, transfer: Transfer },
    Left(usize),
    Failed,
}

/// No two share a cache line.
#[repr(align(128))]
struct RankState {
    queue: Sender<Box<Event>>,
    events: Receiver<Box<Event>>,
    inbox: Mutex<Inbox>,
    last_progress: Mutex<Option<Instant>>,
}

struct Job {
    number: u64,
    states: Vec<RankState>,
    failure: OnceLock<CommError>,
}

pub(crate) struct Threads {
    rank: usize,
    job: Arc<Job>,
}

pub(crate) fn connect(ranks: usize, limits: &Limits) -> impl Iterator<Item = Threads> + use<> {
    let state = |rank| {
        let (queue, events) = crossbeam_channel::unbounded();
        RankState {
            queue,
            events,
            inbox: Mutex::new(Inbox::new(rank, limits)),
            last_progress: Mutex::new(None),
        }
    };
    let (number, states) = (RandomState::new().hash_one(ranks), (0..ranks).map(state).collect());
    let job = Arc::new(Job { number, states, failure: OnceLock::new() });
    (0..ranks).map(move |rank| Threads { rank, job: job.clone() })
}

impl Job {
    fn dispatch(&self, rank: usize, event: Event) {
        let (state, mut own) = (&self.states[rank], Some(event));
        loop {
            let inbox = match state.inbox.try_lock() {
                Ok(inbox) => Some(inbox),
                Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => None,
            };
            match (inbox, own.take()) {
                // This thread's earlier events may be among those that are queued.
                (Some(mut inbox), own) => defer_wakes(move || {
                    let all = state.events.try_iter().map(|event| *event).chain(own);
                    all.for_each(|event| self.handle(&mut inbox, event));
                }),
                // The state holds the receiver, so the channel is open.
                (None, Some(event)) => drop(state.queue.send(event.into())),
                (None, None) => return,
            }
            // A thread that has queued an event and one that has unlocked both run this fence. So
            // either the first sees the lock free, or the second sees the event.
            fence(Ordering::SeqCst);
            if state.events.is_empty() {
                return;
            }
        }
    }

    fn handle(&self, inbox: &mut Inbox, event: Event) {
        if self.failure.get().is_some() {
            return inbox.clear();
        }
        let outcome = match event {
            Event::Posted { poster, transfer } => inbox.post(poster, transfer),
            Event::Left(peer) => inbox.left(peer),
            Event::Failed => Ok(()),
        };
        outcome.unwrap_or_else(|error| self.fail(error));
    }

    fn fail(&self, error: CommError) {
        if self.failure.set(error).is_ok() {
            (0..self.states.len()).for_each(|rank| self.dispatch(rank, Event::Failed));
        }
    }
}

impl Transport for Threads {
    fn name(&self) -> &'static str {
        "threads"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.job.states.len()
    }

    fn post(&self, batch: Vec<Transfer>) {
        for transfer in batch {
            let receiver = if let Transfer::Send(send) = &transfer { send.peer } else { self.rank };
            self.job.dispatch(receiver, Event::Posted { poster: self.rank, transfer });
        }
    }

    fn abort(&self, error: CommError) {
        self.job.fail(error);
    }

    fn failure(&self) -> Option<CommError> {
        self.job.failure.get().cloned()
    }

    fn may_borrow(&self) -> bool {
        true
    }

    fn job(&self) -> u64 {
        self.job.number
    }

    fn host(&self, _: usize) -> usize {
        0
    }

    fn announce_progress(&self, when: Instant) {
        let last = &self.job.states[self.rank].last_progress;
        *last.lock().unwrap_or_else(PoisonError::into_inner) = Some(when);
    }

    fn last_progress(&self, peer: usize) -> Option<Instant> {
        *self.job.states.get(peer)?.last_progress.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        (0..self.world_size()).for_each(|rank| self.job.dispatch(rank, Event::Left(self.rank)));
    }
}
