use std::{
    borrow::Cow,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use futures_timer::Delay;

use crate::{
    CommError, CommResult, Communicator, Group, Message,
    progress::{Progress, Slot},
};

/// How long a waiting thread polls before it sleeps.
const SPIN: Duration = Duration::from_micros(20);
/// Deadlines are cut to this, which any clock can add.
const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Transfers under way. [`wait`](Self::wait) for it, or `.await` it under any runtime.
///
/// Either gives up at the group's [deadline](crate::Limits::deadline). Dropping a request cancels
/// nothing, but a send that was not waited for may be lost when its rank leaves.
#[must_use = "a request reports errors only when it is waited for"]
pub struct Request<T> {
    state: CommResult<Posted<T>>,
}

struct Posted<T> {
    group: Group,
    progress: Arc<Progress>,
    finish: fn(Vec<Message>) -> CommResult<T>,
    subject: Option<Cow<'static, str>>,
    timer: Option<Delay>,
}

impl<T> Request<T> {
    pub(crate) fn refused(error: CommError) -> Self {
        Self { state: Err(error) }
    }

    pub(crate) fn posted(
        group: Group,
        progress: Arc<Progress>,
        subject: Option<Cow<'static, str>>,
        finish: fn(Vec<Message>) -> CommResult<T>,
    ) -> Self {
        Self { state: Ok(Posted { group, progress, finish, subject, timer: None }) }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.state.as_ref().map_or(true, |posted| posted.progress.is_settled())
    }

    /// Blocks until every transfer is complete, or the job fails.
    pub fn wait(self) -> CommResult<T> {
        let posted = self.state?;
        let start = Instant::now();
        while !posted.progress.is_settled() && start.elapsed() < SPIN {
            thread::yield_now();
        }
        if !posted.progress.is_settled() {
            posted.progress.wake_later(&Arc::new(Unpark(thread::current())).into());
        }
        while !posted.progress.is_settled() {
            match posted.deadline().checked_sub(start.elapsed()) {
                Some(left) => thread::park_timeout(left),
                None => break,
            }
        }
        posted.conclude()
    }
}

impl<T> Future for Request<T> {
    type Output = CommResult<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Ok(posted) = &mut self.state {
            posted.progress.wake_later(context.waker());
            if !posted.progress.is_settled() {
                let deadline = posted.deadline();
                let timer = posted.timer.get_or_insert_with(|| Delay::new(deadline));
                std::task::ready!(Pin::new(timer).poll(context));
            }
        }
        let spent = CommError::InvalidConfig("the request has already given its result".into());
        Poll::Ready(std::mem::replace(&mut self.state, Err(spent)).and_then(Posted::conclude))
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("finished", &self.is_finished()).finish()
    }
}

impl<T> Posted<T> {
    fn deadline(&self) -> Duration {
        self.group.limits().deadline.min(FOR_EVER)
    }

    /// The outcome, once the transfers have settled or the deadline has passed.
    fn conclude(self) -> CommResult<T> {
        let (rank, seconds) = (self.group.rank(), self.deadline().as_secs_f64());
        let mut received = Vec::new();
        let mut late = None;
        for slot in self.progress.take_slots() {
            match slot {
                Slot::Done(message) => received.extend(message),
                Slot::Failed(error) => return Err(self.group.fail(error)),
                Slot::Dropped { peer } => {
                    let detail = "is out of reach: the transport dropped a transfer".into();
                    late = late.or(Some(CommError::Disconnected { peer, detail }));
                }
                Slot::Pending { peer, verb, tag } => {
                    let untitled = || format!("a message with tag {tag}").into();
                    let subject = self.subject.clone().unwrap_or_else(untitled);
                    let detail = format!(
                        "rank {rank} waited {seconds} s for rank {peer} to {verb} {subject}; the \
                         ranks may be waiting on each other"
                    );
                    late = late.or(Some(CommError::Timeout { peer, detail }));
                }
            }
        }
        match late {
            Some(error) => Err(self.group.fail(error)),
            None => (self.finish)(received),
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
