//! A rank's listener, and the connections that it has accepted but whose peers are not yet known.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use comm_core::{CommResult, wire::Fault};

use crate::{
    address::cannot_listen,
    clock::Clock,
    fork::NotInherited,
    link::Link,
    open_files,
    protocol::Control,
    reactor::{Readiness, Registrar},
    secure::{Security, is_tampering},
};

/// With more unidentified connections than this, or no file left to open, each gets only the
/// shorter timeout below, so that silent connections cannot keep real ranks out.
const MAX_UNIDENTIFIED: usize = 512;
const CROWDED_TIMEOUT: Duration = Duration::from_secs(2);

/// Accepts a rank's incoming connections, and dials its outgoing ones.
pub(crate) struct Acceptor {
    listener: NotInherited<mio::net::TcpListener>,
    address: SocketAddr,
    ready: Arc<Readiness>,
    unidentified: Vec<Unidentified>,
    clock: Clock,
    timeout: Duration,
    security: Security,
    registrar: Arc<Registrar>,
    /// Since when every attempt to accept has failed.
    failing_since: Option<Duration>,
    last_refusal: Option<String>,
}

/// An accepted connection that has not yet passed the handshake and sent its first message.
struct Unidentified {
    link: Link,
    /// When it was accepted, by the acceptor's clock.
    since: Duration,
}

impl Acceptor {
    pub(crate) fn new(
        listener: TcpListener,
        timeout: Duration,
        security: Security,
        registrar: Arc<Registrar>,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let mut listener = mio::net::TcpListener::from_std(listener);
        Ok(Self {
            address: listener.local_addr()?,
            ready: registrar.watch(&mut listener)?,
            listener: NotInherited::new(listener),
            unidentified: Vec::new(),
            clock: Clock::start(timeout),
            timeout,
            security,
            registrar,
            failing_since: None,
            last_refusal: None,
        })
    }

    pub(crate) fn dial(&self, address: SocketAddr) -> io::Result<Link> {
        Link::dialled(mio::net::TcpStream::connect(address)?, self.security, &self.registrar)
    }

    /// Returns the connections that have now passed the handshake, each with its first message.
    ///
    /// It is an error if the process has been unable to open a file for a while, and there is no
    /// unidentified connection whose timeout would free one.
    pub(crate) fn arrivals(&mut self) -> CommResult<Vec<(Link, Control)>> {
        let (now, crowded_timeout) = (self.clock.now(), CROWDED_TIMEOUT.min(self.timeout / 4));
        let mut is_crowded = self.unidentified.len() > MAX_UNIDENTIFIED;
        match self.accept(now) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                let is_first_failure = self.failing_since.is_none();
                let since = *self.failing_since.get_or_insert(now);
                if open_files::are_used_up(&error) {
                    if self.unidentified.is_empty() && now - since >= crowded_timeout {
                        return Err(cannot_listen(self.address, error));
                    }
                    is_crowded = true;
                } else if is_first_failure {
                    // This is not fatal: the connection stays in the backlog, or else the rank that
                    // dialled reports the failure.
                    tracing::warn!(%error, "cannot accept a connection");
                }
            }
            _ => self.failing_since = None,
        }

        let timeout = if is_crowded { crowded_timeout } else { self.timeout };
        let mut arrivals = Vec::new();
        for Unidentified { mut link, since } in std::mem::take(&mut self.unidentified) {
            match link.read_control().and_then(|heard| link.flush().map(|()| heard)) {
                Ok(Some(control)) => arrivals.push((link, control)),
                Ok(None) if now - since < timeout => {
                    self.unidentified.push(Unidentified { link, since })
                }
                // Only the dialler knows which two ranks this link was to join, so it is told and
                // reports the error.
                Err(Fault::Io(error)) if is_tampering(&error) => {
                    self.note_refusal(&link, &error.to_string());
                    link.close_with(&Control::Tampered);
                }
                Ok(None) | Err(Fault::Io(_)) => {}
                Err(fault) => self.refuse(link, fault.to_string()),
            }
        }
        Ok(arrivals)
    }

    /// Whether a connection may be waiting to be accepted or identified.
    pub(crate) fn has_pending(&self) -> bool {
        self.ready.read.is_set() || !self.unidentified.is_empty()
    }

    /// Closes a connection. A peer that has passed the handshake is told why. Any other learns it
    /// from the handshake itself.
    pub(crate) fn refuse(&mut self, link: Link, reason: String) {
        self.note_refusal(&link, &reason);
        link.close_with(&Control::Refused(reason));
    }

    fn note_refusal(&mut self, link: &Link, reason: &str) {
        let from = link
            .ends()
            .map_or("an unknown address".into(), |ends| ends.peer.ip().to_canonical().to_string());
        tracing::warn!(%from, reason, "refused a connection");
        if link.speaks_the_protocol() {
            self.last_refusal = Some(format!("a process at {from} was refused: {reason}"));
        }
    }

    /// The last refusal of what may have been a rank, which may explain why one is missing.
    pub(crate) fn last_refusal(&self) -> Option<&str> {
        self.last_refusal.as_deref()
    }

    fn accept(&mut self, now: Duration) -> io::Result<()> {
        loop {
            let (stream, _) = self.ready.read.attempt(|| self.listener.accept())?;
            let link = Link::accepted(stream, self.security, &self.registrar)?;
            self.unidentified.push(Unidentified { link, since: now });
            self.failing_since = None;
        }
    }
}
