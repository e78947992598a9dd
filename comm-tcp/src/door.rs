//! The listener, and connections that have not yet said who they are.

use std::{
    io,
    net::TcpListener,
    sync::Arc,
    time::{Duration, Instant},
};

use comm_core::wire::Fault;

use crate::{
    handshake::Secret,
    link::Link,
    protocol::Control,
    reactor::{Readiness, Registrar},
};

/// With more strangers than this, each has only a short time to introduce itself.
const CROWD: usize = 512;
const CROWDED_PATIENCE: Duration = Duration::from_secs(2);

/// Makes a rank's connections, in both directions.
pub(crate) struct Door {
    listener: mio::net::TcpListener,
    ready: Arc<Readiness>,
    /// Each with the time at which it came.
    strangers: Vec<(Link, Instant)>,
    patience: Duration,
    secret: Secret,
    registrar: Arc<Registrar>,
}

impl Door {
    pub(crate) fn new(
        listener: TcpListener,
        patience: Duration,
        secret: Secret,
        registrar: Arc<Registrar>,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let mut listener = mio::net::TcpListener::from_std(listener);
        let ready = registrar.watch(&mut listener)?;
        Ok(Self { listener, ready, strangers: Vec::new(), patience, secret, registrar })
    }

    pub(crate) fn dial(&self, address: std::net::SocketAddr) -> io::Result<Link> {
        Link::dialled(mio::net::TcpStream::connect(address)?, &self.secret, &self.registrar)
    }

    /// The connections that have passed the handshake and said their first message, each with that.
    pub(crate) fn arrivals(&mut self) -> Vec<(Link, Control)> {
        if let Err(error) = self.accept()
            && error.kind() != io::ErrorKind::WouldBlock
        {
            // The connection stays in the backlog, or its dialler reports it.
            tracing::warn!(%error, "cannot accept a connection");
        }
        let patience = if self.strangers.len() > CROWD { CROWDED_PATIENCE } else { self.patience };
        let mut arrivals = Vec::new();
        for (mut link, since) in std::mem::take(&mut self.strangers) {
            match link.hear().and_then(|heard| link.flush().map(|()| heard)) {
                Ok(Some(control)) => arrivals.push((link, control)),
                Ok(None) if since.elapsed() < patience => self.strangers.push((link, since)),
                Ok(None) | Err(Fault::Io(_)) => {}
                Err(fault) => link.refuse(fault.to_string()),
            }
        }
        arrivals
    }

    fn accept(&mut self) -> io::Result<()> {
        loop {
            let (stream, _) = self.ready.read.attempt(|| self.listener.accept())?;
            let link = Link::accepted(stream, &self.secret, &self.registrar)?;
            self.strangers.push((link, Instant::now()));
        }
    }
}
