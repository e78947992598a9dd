//! A link to a known peer, and the stages of its life.

use std::{io, time::Duration};

use crate::{link::Link, protocol::Control};

/// What a link is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// Liveness, dialled by this rank.
    Watching,
    /// Liveness, dialled by the peer.
    Watched,
    /// Messages in both directions, so that acknowledgements ride along with them. Whoever sends
    /// first dials; if both do, the lower rank's link stays.
    Data,
}

impl Role {
    pub(super) fn is_liveness(self) -> bool {
        self != Self::Data
    }
}

pub(super) struct Channel {
    /// Absent if the dial failed at once, or gave way to the peer's.
    pub(super) link: Option<Link>,
    /// Whether both ends have accepted it.
    pub(super) open: bool,
    /// When the peer last showed a sign of life, by the engine's clock.
    pub(super) last_heard: Duration,
    /// When and how it broke. It keeps its transfers until the engine has decided what that means.
    pub(super) broken: Option<(Duration, io::Error)>,
}

impl Channel {
    pub(super) fn new(link: io::Result<Link>, now: Duration) -> Self {
        let (link, broken) = match link {
            Ok(link) => (Some(link), None),
            Err(error) => (None, Some((now, error))),
        };
        Self { link, open: false, last_heard: now, broken }
    }

    /// For how long nothing has come on a link that should bring something.
    pub(super) fn silence(&mut self, now: Duration) -> Duration {
        if self.live().is_none_or(Link::has_heard) {
            self.last_heard = now;
        }
        now - self.last_heard
    }

    /// The link, unless it is broken.
    pub(super) fn live(&mut self) -> Option<&mut Link> {
        self.link.as_mut().filter(|_| self.broken.is_none())
    }

    pub(super) fn say(&mut self, control: &Control) {
        self.live().into_iter().for_each(|link| link.say(control));
    }

    /// Queues a heartbeat after a silence of `pace`.
    pub(super) fn beat(&mut self, pace: Duration) {
        let quiet = |link: &Link| link.session.is_flushed() && link.last_spoke().elapsed() >= pace;
        if self.open && self.link.as_ref().is_some_and(quiet) {
            self.say(&Control::Heartbeat);
        }
    }
}
