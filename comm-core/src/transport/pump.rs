//! Sharing the work on a rank's links between its callers and a thread of their own.
//!
//! A caller that waits does the work itself, because waking another thread costs more than a small
//! message does. Meanwhile the thread only takes a turn every few milliseconds. When no caller
//! helps, the thread does all the work, and sleeps between turns until a peer wakes it.

use std::{
    io,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, TryLockError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle, Thread},
    time::Duration,
};

use super::Transfer;
use crate::{CommError, transfer::defer_wakes};

/// How often the thread takes a turn while a caller does the work.
const CHECK_INTERVAL: Duration = Duration::from_millis(2);

/// The state of a rank's links. No method blocks.
pub trait Engine: Send + 'static {
    /// Starts the transfers.
    fn post(&mut self, batch: Vec<Transfer>);

    /// Whether any transfer is unfinished.
    fn is_waiting(&self) -> bool;

    /// Serves the links that have unfinished transfers. Returns whether any byte moved.
    fn advance(&mut self) -> bool;

    /// Serves every link. Returns how long it can now do without a turn unless the [`Alarm`] rings,
    /// or `None` once the rank has left.
    fn turn(&mut self) -> Option<Duration>;

    /// Ends the job, and drops every transfer.
    fn fail(&mut self, error: CommError);
}

/// What the thread sleeps on. Peers ring it too, by their own means.
pub trait Alarm: Send + Sync + 'static {
    /// Makes sure that whatever happens from now on cuts the next sleep short.
    fn set(&self) {}

    /// Takes note of what has happened, sleeping for `longest` at most if nothing has.
    fn sleep(&self, longest: Duration);

    /// Cuts the current or the next sleep short.
    fn ring(&self);
}

/// An [`Engine`] with its thread. Dropping it waits for the engine's last turn.
pub struct Pump<E: Engine> {
    shared: Arc<Shared<E>>,
    thread: Thread,
    handle: Option<JoinHandle<()>>,
}

struct Shared<E> {
    engine: Mutex<E>,
    alarm: Box<dyn Alarm>,
    /// Whether a caller has done the work since the thread last looked.
    helped: AtomicBool,
    /// Whether the thread waits for the lock, which a spinning caller could keep from it.
    wanted: AtomicBool,
    /// Whether the thread, after its last turn, relies on the alarm. Set under the lock.
    asleep: AtomicBool,
    /// Whether the engine had unfinished transfers when the lock was last held.
    waiting: AtomicBool,
}

impl<E: Engine> Pump<E> {
    /// Starts the thread of `rank`, named after the `backend`.
    pub fn start(backend: &str, rank: usize, engine: E, alarm: impl Alarm) -> io::Result<Self> {
        let [helped, wanted, asleep, waiting] = Default::default();
        let (engine, alarm) = (Mutex::new(engine), Box::new(alarm));
        let shared = Arc::new(Shared { engine, alarm, helped, wanted, asleep, waiting });
        let own = shared.clone();
        let serve = move || {
            if panic::catch_unwind(AssertUnwindSafe(|| own.serve())).is_err() {
                let reason = "the thread that moves its data panicked".into();
                own.run_locked(own.lock(), |engine| {
                    engine.fail(CommError::Aborted { peer: rank, reason })
                });
            }
        };
        let handle = thread::Builder::new().name(format!("comm-{backend}-{rank}")).spawn(serve)?;
        Ok(Self { shared, thread: handle.thread().clone(), handle: Some(handle) })
    }

    /// Changes the engine, and has the thread take a turn at once.
    pub fn with<T>(&self, change: impl FnOnce(&mut E) -> T) -> T {
        let outcome = self.shared.run_locked(self.shared.lock(), change);
        self.shared.wake_thread();
        self.rest();
        outcome
    }

    /// For [`Transport::post`](super::Transport::post).
    pub fn post(&self, batch: Vec<Transfer>) {
        self.shared.run_locked(self.shared.lock(), |engine| engine.post(batch));
        if self.shared.waiting.load(Relaxed) {
            self.shared.wake_thread();
        }
    }

    /// For [`Transport::progress`](super::Transport::progress).
    pub fn progress(&self) -> bool {
        self.shared.waiting.load(Relaxed) && self.help(E::advance).unwrap_or(false)
    }

    /// Does some of the thread's work, unless another is at it.
    pub fn help<T>(&self, work: impl FnOnce(&mut E) -> T) -> Option<T> {
        let shared = &*self.shared;
        if shared.wanted.load(Relaxed) {
            return None;
        }
        shared.helped.store(true, Relaxed);
        let engine = match shared.engine.try_lock() {
            Ok(engine) => engine,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        let outcome = shared.run_locked(engine, work);
        // The work may have read bytes ahead that it has not handled. No peer will ring the alarm
        // for those, so the thread is woken.
        shared.wake_thread();
        Some(outcome)
    }

    /// For [`Transport::rest`](super::Transport::rest).
    pub fn rest(&self) {
        self.shared.helped.store(false, Relaxed);
        self.thread.unpark();
    }
}

impl<E: Engine> Shared<E> {
    fn lock(&self) -> MutexGuard<'_, E> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A waker may post at once, so none is called until the lock is free.
    fn run_locked<T>(&self, mut engine: MutexGuard<'_, E>, work: impl FnOnce(&mut E) -> T) -> T {
        defer_wakes(move || {
            let outcome = work(&mut engine);
            self.waiting.store(engine.is_waiting(), Relaxed);
            drop(engine);
            outcome
        })
    }

    fn wake_thread(&self) {
        if self.asleep.load(Relaxed) && self.asleep.swap(false, Relaxed) {
            self.alarm.ring();
        }
    }

    fn serve(&self) {
        let mut idle = false;
        loop {
            let helped = self.helped.swap(false, Relaxed);
            // While the alarm is set, a peer needs a system call to ring it. So it is set only
            // after a turn with nothing to do.
            let may_sleep = idle && !helped;
            if may_sleep {
                self.alarm.set();
            }
            self.wanted.store(true, Relaxed);
            let engine = self.lock();
            self.wanted.store(false, Relaxed);
            let turn = |engine: &mut E| {
                self.asleep.store(may_sleep, Relaxed);
                engine.turn()
            };
            let Some(longest) = self.run_locked(engine, turn) else { return };
            idle = !longest.is_zero();
            if helped {
                thread::park_timeout(CHECK_INTERVAL);
            }
            self.alarm.sleep(if may_sleep { longest } else { Duration::ZERO });
            self.asleep.store(false, Relaxed);
        }
    }
}

impl<E: Engine> Drop for Pump<E> {
    fn drop(&mut self) {
        // A waker that the thread calls may own the last request, and so drop this on that thread.
        self.handle.take_if(|_| self.thread.id() != thread::current().id()).map(JoinHandle::join);
    }
}
