//! The listener, and connections that have not yet said who they are.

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
    link::Link,
    open_files,
    protocol::Control,
    reactor::{Readiness, Registrar},
    rendezvous::Seat,
    secure::{Terms, is_tampering},
};

/// With more strangers than this, or no file left to open, each has only a short time to introduce
/// itself.
const CROWD: usize = 512;
const CROWDED_PATIENCE: Duration = Duration::from_secs(2);

/// Makes a rank's connections, in both directions.
pub(crate) struct Door {
    listener: mio::net::TcpListener,
    address: SocketAddr,
    ready: Arc<Readiness>,
    /// Each with the time at which it came.
    strangers: Vec<(Link, Duration)>,
    clock: Clock,
    patience: Duration,
    terms: Terms,
    registrar: Arc<Registrar>,
    /// Since when every attempt to accept has failed.
    failing_since: Option<Duration>,
    last_refusal: Option<String>,
}

impl Door {
    pub(crate) fn new(
        listener: TcpListener,
        seat: &Seat,
        registrar: Arc<Registrar>,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let mut listener = mio::net::TcpListener::from_std(listener);
        Ok(Self {
            address: listener.local_addr()?,
            ready: registrar.watch(&mut listener)?,
            listener,
            strangers: Vec::new(),
            clock: Clock::start(seat.settings.timeout),
            patience: seat.settings.timeout,
            terms: seat.terms,
            registrar,
            failing_since: None,
            last_refusal: None,
        })
    }

    pub(crate) fn dial(&self, address: SocketAddr) -> io::Result<Link> {
        Link::dialled(mio::net::TcpStream::connect(address)?, self.terms, &self.registrar)
    }

    /// The connections that have passed the handshake and said their first message, each with that.
    ///
    /// It is an error if the process has had no file left for a while, and no stranger holds one.
    pub(crate) fn arrivals(&mut self) -> CommResult<Vec<(Link, Control)>> {
        let (now, brief) = (self.clock.now(), CROWDED_PATIENCE.min(self.patience / 4));
        let mut is_crowded = self.strangers.len() > CROWD;
        match self.accept(now) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                let is_news = self.failing_since.is_none();
                let since = *self.failing_since.get_or_insert(now);
                if open_files::are_used_up(&error) {
                    if self.strangers.is_empty() && now - since >= brief {
                        return Err(cannot_listen(self.address, error));
                    }
                    is_crowded = true;
                } else if is_news {
                    // The connection stays in the backlog, or its dialler reports it.
                    tracing::warn!(%error, "cannot accept a connection");
                }
            }
            _ => self.failing_since = None,
        }

        let patience = if is_crowded { brief } else { self.patience };
        let mut arrivals = Vec::new();
        for (mut link, since) in std::mem::take(&mut self.strangers) {
            match link.hear().and_then(|heard| link.flush().map(|()| heard)) {
                Ok(Some(control)) => arrivals.push((link, control)),
                Ok(None) if now - since < patience => self.strangers.push((link, since)),
                // Only the dialler knows which link of the job this was to be.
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

    /// Whether anyone may be waiting to come in.
    pub(crate) fn has_callers(&self) -> bool {
        self.ready.read.is_set() || !self.strangers.is_empty()
    }

    /// Closes a connection. One that has passed the handshake is told why; any other knows.
    pub(crate) fn refuse(&mut self, link: Link, reason: String) {
        self.note_refusal(&link, &reason);
        link.close_with(&Control::Refused(reason));
    }

    fn note_refusal(&mut self, link: &Link, reason: &str) {
        let from = link.ends().map_or("an unknown address".into(), |[_, theirs]| {
            theirs.ip().to_canonical().to_string()
        });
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
            self.strangers.push((Link::accepted(stream, self.terms, &self.registrar)?, now));
            self.failing_since = None;
        }
    }
}
