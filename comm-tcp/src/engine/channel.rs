//! A link to a known peer, and the stages of its life.

use std::{io, time::Duration};

use crate::{link::Link, protocol::Control};

/// What a link is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// It carries heartbeats and news of other ranks, and this rank dialled it.
    Watching,
    /// It carries the same, and the peer dialled it.
    Watched,
    /// It carries messages in both directions, so that TCP's acknowledgements share packets with
    /// them. Whoever sends first dials; if both do, the lower rank's link stays.
    Data,
}

impl Role {
    pub(super) fn is_liveness(self) -> bool {
        self != Self::Data
    }
}

/// A rank has at most one channel for each peer and role.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ChannelKey {
    pub(super) peer: usize,
    pub(super) role: Role,
}

impl ChannelKey {
    pub(super) fn data(peer: usize) -> Self {
        Self { peer, role: Role::Data }
    }
}

pub(super) struct Channel {
    /// This is `None` if the dial failed at once, or if the link that the peer dialled is to be
    /// used instead.
    pub(super) link: Option<Link>,
    /// Whether both ends have accepted it.
    pub(super) open: bool,
    /// When the peer last showed a sign of life, by the engine's clock.
    pub(super) last_received: Duration,
    /// When and how it broke. It keeps its transfers until the engine has decided what that means.
    pub(super) broken: Option<Breakage>,
}

pub(super) struct Breakage {
    /// When the link broke, by the engine's clock.
    pub(super) since: Duration,
    pub(super) error: io::Error,
}

impl Channel {
    pub(super) fn new(link: io::Result<Link>, now: Duration) -> Self {
        let (link, broken) = match link {
            Ok(link) => (Some(link), None),
            Err(error) => (None, Some(Breakage { since: now, error })),
        };
        Self { link, open: false, last_received: now, broken }
    }

    /// The time since the last byte came. Every link carries heartbeats, so a long silence is a
    /// fault.
    pub(super) fn silence(&mut self, now: Duration) -> Duration {
        if self.live().is_none_or(Link::has_received) {
            self.last_received = now;
        }
        now - self.last_received
    }

    /// The link, unless it is broken.
    pub(super) fn live(&mut self) -> Option<&mut Link> {
        self.link.as_mut().filter(|_| self.broken.is_none())
    }

    pub(super) fn say(&mut self, control: &Control) {
        self.live().into_iter().for_each(|link| link.say(control));
    }

    /// Queues a heartbeat if this rank has sent nothing on the link for the time `pace`.
    pub(super) fn queue_heartbeat(&mut self, pace: Duration) {
        let quiet = |link: &Link| link.session.is_flushed() && link.last_sent().elapsed() >= pace;
        if self.open && self.link.as_ref().is_some_and(quiet) {
            self.say(&Control::Heartbeat);
        }
    }
}
