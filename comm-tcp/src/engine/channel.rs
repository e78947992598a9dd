//! A link to a known peer, and the stages of its life.

use std::{
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::outbound::Outbound;
use crate::{link::Link, protocol::Control, reactor::Reactor};

/// What a link is for. Each direction of data has its own, dialled by the sender, so the receiver's
/// replies never queue behind a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// Liveness, dialled by this rank.
    Watching,
    /// Liveness, dialled by the peer.
    Watched,
    Sending,
    Receiving,
}

impl Role {
    pub(super) fn is_liveness(self) -> bool {
        matches!(self, Self::Watching | Self::Watched)
    }
}

pub(super) struct Channel {
    /// Absent if the dial failed at once.
    pub(super) link: Option<Link>,
    /// Whether both ends have accepted it.
    pub(super) open: bool,
    /// When and how it broke. It keeps its sends until the engine has decided what that means.
    pub(super) broken: Option<(Instant, io::Error)>,
    pub(super) outbound: Outbound,
}

impl Channel {
    pub(super) fn dial(address: SocketAddr, hello: &Control, reactor: &mut Reactor) -> Self {
        let link = mio::net::TcpStream::connect(address).and_then(|s| Link::new(s, reactor));
        let (link, broken) = match link {
            Ok(link) => (Some(link), None),
            Err(error) => (None, Some((Instant::now(), error))),
        };
        let mut channel = Self { link, open: false, broken, outbound: Outbound::default() };
        channel.say(hello);
        channel
    }

    pub(super) fn accept(mut link: Link) -> Self {
        link.say(&Control::Welcome);
        Self { link: Some(link), open: true, broken: None, outbound: Outbound::default() }
    }

    /// The link, unless it is broken.
    pub(super) fn live(&mut self) -> Option<&mut Link> {
        self.link.as_mut().filter(|_| self.broken.is_none())
    }

    pub(super) fn say(&mut self, control: &Control) {
        self.live().into_iter().for_each(|link| link.say(control));
    }

    pub(super) fn holds_a_send(&self) -> bool {
        self.outbound.holds_a_send() || self.link.as_ref().is_some_and(Link::holds_a_send)
    }

    /// Queues the sends that are due, or a heartbeat after a silence of `pace`.
    pub(super) fn speak(&mut self, pace: Duration) {
        let Some(link) = self.link.as_mut().filter(|_| self.open) else { return };
        self.outbound.announce(link);
        if link.is_flushed() && link.last_spoke.elapsed() >= pace {
            link.say(&Control::Heartbeat);
        }
    }
}
