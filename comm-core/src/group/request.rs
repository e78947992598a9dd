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
    group::{Deadline, Transport},
    transfer::{BatchStatus, Pending, Slot},
};

/// A waiting thread polls this many times before it looks at the clock.
const TIGHT_POLLS: u32 = 4;
/// When nothing has moved for this long, the thread yields its core between polls. A yield takes
/// about as long itself, and the rank that it waits for may need this very core.
const TIGHT: Duration = Duration::from_micros(2);
/// When nothing has moved for this long, the thread sleeps.
const SPIN: Duration = Duration::from_micros(200);
/// While data moves, a wait checks its deadline only after this long. Most waits end sooner, and so
/// never pay for the check.
const BRIEF: Duration = Duration::from_millis(1);

/// Transfers under way. [`wait`](Self::wait) for it, or `.await` it under any runtime.
///
/// Either gives up at the group's [deadline](crate::Limits::deadline). Dropping a request cancels
/// nothing, but a send that was not waited for may be lost when its rank leaves. A panic that drops
/// one ends the job, even if it is caught.
#[must_use = "a request reports errors only when it is waited for"]
pub struct Request<T> {
    state: CommResult<(Group, Posted)>,
    finish: fn(Vec<Message>) -> CommResult<T>,
    deadline: Deadline,
    timer: Option<Delay>,
}

impl<T> Request<T> {
    pub(crate) fn new(
        state: CommResult<(Group, Posted)>,
        finish: fn(Vec<Message>) -> CommResult<T>,
    ) -> Self {
        Self { state, finish, deadline: Deadline::default(), timer: None }
    }

    /// A request that was never posted, and yields `error`.
    pub fn refused(error: CommError) -> Self {
        Self::new(Err(error), |_| Err(CommError::InvalidConfig("it was never posted".into())))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.state.as_ref().map_or(true, |(_, posted)| posted.status.is_settled())
    }

    /// Blocks until every transfer is complete, or the job fails.
    pub fn wait(mut self) -> CommResult<T> {
        if let Ok((group, posted)) = &self.state {
            let _guard = group.transport().enter();
            posted.wait(group);
        }
        self.finalize()
    }

    fn finalize(&mut self) -> CommResult<T> {
        let spent = || CommError::InvalidConfig("the request has already given its result".into());
        let (group, posted) = std::mem::replace(&mut self.state, Err(spent()))?;
        let _guard = group.transport().enter();
        let mut received = Vec::new();
        posted.finalize(&group, |message| received.push(message))?;
        (self.finish)(received)
    }
}

impl<T> Future for Request<T> {
    type Output = CommResult<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { state, deadline, timer, .. } = &mut *self;
        if let Ok((group, posted)) = state {
            posted.status.wake_later(context.waker());
            if !posted.status.is_settled() {
                group.transport().rest();
                while let Some(longest) = posted.next_sleep(group, deadline) {
                    let delay = timer.get_or_insert_with(|| Delay::new(longest));
                    std::task::ready!(Pin::new(delay).poll(context));
                    *timer = None;
                }
            }
        }
        Poll::Ready(self.finalize())
    }
}

impl<T> Drop for Request<T> {
    fn drop(&mut self) {
        // The peers would wait for whatever was to follow these transfers.
        if let Ok((group, _)) = &self.state {
            group.transport().abort_if_panicking();
        }
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("finished", &self.is_finished()).finish()
    }
}

/// A batch that the transport has been given.
pub(crate) struct Posted {
    pub(crate) status: Arc<BatchStatus>,
    pub(crate) subject: Option<Cow<'static, str>>,
}

impl Posted {
    /// Blocks until the transfers have settled or the deadline has passed. While data moves this
    /// thread moves it, which spares two wake-ups a message.
    pub(crate) fn wait(&self, group: &Group) {
        let transport = group.transport();
        for _ in 0..TIGHT_POLLS {
            if self.status.is_settled() {
                return;
            }
            if !transport.progress() {
                hint::spin_loop();
            }
        }
        let start = Instant::now();
        let (mut moved, mut deadline) = (start, Deadline::default());
        while !self.status.is_settled() {
            let (has_moved, now) = (transport.progress(), Instant::now());
            match now - moved {
                _ if has_moved => moved = now,
                idle if idle < TIGHT => hint::spin_loop(),
                idle if idle < SPIN => thread::yield_now(),
                _ => break,
            }
            if moved - start >= BRIEF && self.next_sleep(group, &mut deadline).is_none() {
                return;
            }
        }
        if !self.status.is_settled() {
            self.status.wake_later(&Arc::new(Unpark(thread::current())).into());
            transport.rest();
        }
        while !self.status.is_settled()
            && let Some(longest) = self.next_sleep(group, &mut deadline)
        {
            thread::park_timeout(longest);
        }
    }

    /// Gives `None` if the wait is over, because the deadline has passed or this rank has closed.
    /// Closing is checked here because a transfer that is already in a peer's inbox is not woken by
    /// it.
    fn next_sleep(&self, group: &Group, deadline: &mut Deadline) -> Option<Duration> {
        let is_open = !group.transport().is_closed();
        deadline.next_sleep(group, || self.status.awaited()).filter(|_| is_open)
    }

    /// The outcome, once the transfers have settled or the deadline has passed.
    pub(crate) fn finalize(
        self,
        group: &Group,
        mut receive: impl FnMut(Message),
    ) -> CommResult<()> {
        // A transfer that went wrong explains those that are still pending, not the reverse.
        let (mut failed, mut dropped, mut late) = (None, None, None);
        for slot in self.status.take_slots() {
            match slot {
                Slot::Done(None) => {}
                Slot::Done(Some(message)) => {
                    group.counters().received(message.descriptor().bytes());
                    receive(message);
                }
                Slot::Failed(error) => failed = failed.or(Some(*error)),
                Slot::Dropped { peer } => dropped = dropped.or(Some(peer)),
                Slot::Pending(pending) => late = late.or(Some(pending)),
            }
        }
        let error = match (failed, dropped, late) {
            (None, None, None) => return Ok(()),
            (Some(error), ..) => error,
            (None, Some(peer), _) => {
                let detail = "is out of reach: the transport dropped a transfer".into();
                CommError::Disconnected { peer, detail }
            }
            (None, None, Some(Pending { peer, verb, tag })) => {
                let (rank, seconds) =
                    (group.transport().rank(), group.limits().deadline.as_secs_f64());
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
