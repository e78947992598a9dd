//! The listener, and connections that have not yet said who they are.

use std::{
    io,
    net::TcpListener,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    link::{Fault, Link},
    protocol::Control,
    reactor::{Reactor, Readiness},
};

pub(crate) struct Door {
    listener: mio::net::TcpListener,
    ready: Arc<Readiness>,
    /// Each with the time by which it must have introduced itself.
    strangers: Vec<(Link, Instant)>,
    patience: Duration,
}

impl Door {
    pub(crate) fn new(
        listener: TcpListener,
        patience: Duration,
        reactor: &mut Reactor,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let mut listener = mio::net::TcpListener::from_std(listener);
        let ready = reactor.watch(&mut listener)?;
        Ok(Self { listener, ready, strangers: Vec::new(), patience })
    }

    /// The connections that have just introduced themselves, each with its first message.
    pub(crate) fn arrivals(&mut self, reactor: &mut Reactor) -> Vec<(Link, Control)> {
        if let Err(error) = self.accept(reactor) {
            // The connection stays in the backlog, or its dialler reports it.
            tracing::warn!(%error, "cannot accept a connection");
        }
        let mut arrivals = Vec::new();
        for (mut link, deadline) in std::mem::take(&mut self.strangers) {
            match link.hear() {
                Ok(Some(control)) => arrivals.push((link, control)),
                Ok(None) if Instant::now() < deadline => self.strangers.push((link, deadline)),
                Ok(None) | Err(Fault::Io(_)) => {}
                Err(Fault::Protocol(error)) => refuse(link, error.to_string()),
            }
        }
        arrivals
    }

    fn accept(&mut self, reactor: &mut Reactor) -> io::Result<()> {
        while let Some((socket, _)) = self.ready.read.attempt(|| self.listener.accept())? {
            self.strangers.push((Link::new(socket, reactor)?, Instant::now() + self.patience));
        }
        Ok(())
    }
}

/// Closes a connection, and tells it why if that can be done at once.
pub(crate) fn refuse(mut link: Link, reason: String) {
    tracing::warn!(from = ?link.remote(), reason, "refused a connection");
    link.say(&Control::Refused(reason));
    link.flush().ok();
}
