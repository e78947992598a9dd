use std::{
    borrow::Cow,
    fmt, hint,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use futures_timer::Delay;

use crate::{
    CommError, CommResult, Group, Message,
    progress::{Progress, Slot},
};

/// A waiting thread polls this many times before it starts to yield its core between polls. They are
/// few, as each may be a system call, and the rank that it waits for may need this very core.
const TIGHT_POLLS: u32 = 4;
/// How long it then goes on, while nothing moves, before it sleeps.
const SPIN: Duration = Duration::from_micros(200);
/// Deadlines are cut to this, which any clock can add.
const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Transfers under way. [`wait`](Self::wait) for it, or `.await` it under any runtime.
///
/// Either gives up at the group's [deadline](crate::Limits::deadline). Dropping a request cancels
/// nothing, but a send that was not waited for may be lost when its rank leaves.
#[must_use = "a request reports errors only when it is waited for"]
pub struct Request<T> {
    state: CommResult<(Group, Posted)>,
    finish: fn(Vec<Message>) -> CommResult<T>,
    timer: Option<Delay>,
}

impl<T> Request<T> {
    pub(crate) fn new(
        state: CommResult<(Group, Posted)>,
        finish: fn(Vec<Message>) -> CommResult<T>,
    ) -> Self {
        Self { state, finish, timer: None }
    }

    /// A request that was never posted, and yields `error`.
    pub fn refused(error: CommError) -> Self {
        Self::new(Err(error), |_| Err(CommError::InvalidConfig("it was never posted".into())))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.state.as_ref().map_or(true, |(_, posted)| posted.progress.is_settled())
    }

    /// Blocks until every transfer is complete, or the job fails.
    pub fn wait(mut self) -> CommResult<T> {
        if let Ok((group, posted)) = &self.state {
            posted.wait(group);
        }
        self.conclude()
    }

    fn conclude(&mut self) -> CommResult<T> {
        let spent = || CommError::InvalidConfig("the request has already given its result".into());
        let (group, posted) = std::mem::replace(&mut self.state, Err(spent()))?;
        let mut received = Vec::new();
        posted.conclude(&group, |message| received.push(message))?;
        (self.finish)(received)
    }
}

impl<T> Future for Request<T> {
    type Output = CommResult<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { state, timer, .. } = &mut *self;
        if let Ok((group, posted)) = state {
            posted.progress.wake_later(context.waker());
            if !posted.progress.is_settled() {
                group.transport().rest();
                let timer = timer.get_or_insert_with(|| Delay::new(deadline(group)));
                std::task::ready!(Pin::new(timer).poll(context));
            }
        }
        Poll::Ready(self.conclude())
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("finished", &self.is_finished()).finish()
    }
}

fn deadline(group: &Group) -> Duration {
    group.limits().deadline.min(FOR_EVER)
}

/// A batch that the transport has been given.
pub(crate) struct Posted {
    pub(crate) progress: Arc<Progress>,
    pub(crate) subject: Option<Cow<'static, str>>,
}

impl Posted {
    /// Blocks until the transfers have settled or the deadline has passed. While data moves this
    /// thread moves it, which spares two wake-ups a message.
    pub(crate) fn wait(&self, group: &Group) {
        let transport = group.transport();
        for _ in 0..TIGHT_POLLS {
            if self.progress.is_settled() {
                return;
            }
            if !transport.progress() {
                hint::spin_loop();
            }
        }
        let start = Instant::now();
        let mut moved = start;
        while !self.progress.is_settled() {
            if transport.progress() {
                moved = Instant::now();
            } else if moved.elapsed() < SPIN {
                thread::yield_now();
            } else {
                break;
            }
            if moved - start >= deadline(group) {
                return;
            }
        }
        if !self.progress.is_settled() {
            self.progress.wake_later(&Arc::new(Unpark(thread::current())).into());
            transport.rest();
        }
        while !self.progress.is_settled()
            && let Some(left) = deadline(group).checked_sub(start.elapsed())
        {
            thread::park_timeout(left);
        }
    }

    /// The outcome, once the transfers have settled or the deadline has passed.
    pub(crate) fn conclude(
        self,
        group: &Group,
        mut receive: impl FnMut(Message),
    ) -> CommResult<()> {
        // A transfer that went wrong explains those that are still pending, not the reverse.
        let (mut failed, mut dropped, mut late) = (None, None, None);
        for slot in self.progress.take_slots() {
            match slot {
                Slot::Done(None) => {}
                Slot::Done(Some(message)) => {
                    group.meter().received(message.descriptor().bytes());
                    receive(message);
                }
                Slot::Failed(error) => failed = failed.or(Some(*error)),
                Slot::Dropped { peer } => dropped = dropped.or(Some(peer)),
                Slot::Pending { peer, verb, tag } => late = late.or(Some((peer, verb, tag))),
            }
        }
        let error = match (failed, dropped, late) {
            (None, None, None) => return Ok(()),
            (Some(error), ..) => error,
            (None, Some(peer), _) => {
                let detail = "is out of reach: the transport dropped a transfer".into();
                CommError::Disconnected { peer, detail }
            }
            (None, None, Some((peer, verb, tag))) => {
                let (rank, seconds) = (group.transport().rank(), deadline(group).as_secs_f64());
                let subject = self.subject.unwrap_or(format!("a message with tag {tag}").into());
                let detail = format!(
                    "rank {rank} waited {seconds} s for rank {peer} to {verb} {subject}; the ranks \
                     may be waiting on each other"
                );
                CommError::Timeout { peer, detail }
            }
        };
        Err(group.fail(error))
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
