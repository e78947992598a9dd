//! The client's side of the rendezvous, which every rank but the server runs.

use std::{
    io,
    net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::Duration,
};

use comm_core::{CommError, CommResult, transport::Alarm, wire::Fault};

use super::{Formed, LONGEST_PAUSE, RankConfig, TICK, gone_early, timed_out};
use crate::{
    address::{self, cannot_listen, cannot_reach, is_loopback},
    clock::Clock,
    launch::{Launch, Rendezvous, ServerAddress},
    link::{Ends, Link, tampered},
    open_files,
    protocol::{Control, LaunchIdentity, MissingRanks, Roster},
    reactor::Reactor,
    secure::is_tampering,
    settings::listen_everywhere,
};

/// How long one address may take to connect, and again to shake hands, before the next is tried.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);

/// Why an attempt to join has ended.
enum JoinError {
    /// Another attempt may succeed: the server may not be there yet, or the address may be an old
    /// one.
    Transient(io::Error),
    Fatal(CommError),
}

impl From<io::Error> for JoinError {
    fn from(error: io::Error) -> Self {
        Self::Transient(error)
    }
}

impl From<CommError> for JoinError {
    fn from(error: CommError) -> Self {
        Self::Fatal(error)
    }
}

struct Client<'a> {
    config: RankConfig,
    launch: &'a Launch,
    clock: Clock,
    reactor: Reactor,
    /// A listener on an address that the user chose.
    listener: Option<TcpListener>,
    /// The server's address, as last looked up.
    root: String,
}

pub(crate) fn join(
    config: RankConfig,
    listener: Option<TcpListener>,
    launch: &Launch,
) -> CommResult<Formed> {
    let (root, timeout) = (launch.rendezvous.to_string(), config.settings.timeout);
    let reactor = Reactor::new().map_err(|error| cannot_reach(0, &root, error))?;
    let mut client =
        Client { config, launch, clock: Clock::start(timeout), reactor, listener, root };
    let (roster, listener) = client.retry_until_timeout()?;
    let Client { config, reactor, .. } = client;
    let acceptor = config.acceptor(listener, &reactor);
    let acceptor = acceptor.map_err(|error| cannot_listen(roster.addresses[config.rank], error))?;
    Ok(Formed { config, roster, reactor, acceptor })
}

impl Client<'_> {
    /// Tries to join, with growing pauses between the attempts.
    fn retry_until_timeout(&mut self) -> CommResult<(Roster, TcpListener)> {
        let (rendezvous, timeout) = (&self.launch.rendezvous, self.config.settings.timeout);
        let mut look_up =
            rendezvous.address_lookup(timeout).map_err(|error| rendezvous.lookup_failed(error))?;
        let mut pause = Duration::from_millis(2);
        loop {
            self.config.check()?;
            let found = look_up().map_err(|error| rendezvous.lookup_failed(error))?;
            let error = match found.map(|found| self.attempt(found)) {
                Some(Ok(joined)) => return Ok(joined),
                Some(Err(JoinError::Fatal(error))) => return Err(error),
                Some(Err(JoinError::Transient(error))) => error,
                None => io::Error::new(io::ErrorKind::TimedOut, "it has posted no address"),
            };
            if open_files::are_used_up(&error) {
                return Err(self.cannot_join(error));
            }
            if self.clock.left().is_zero() {
                let text = format!("{error}, after {} s of trying", timeout.as_secs_f64());
                return Err(self.cannot_join(io::Error::new(error.kind(), text)));
            }
            thread::sleep(pause.min(self.clock.left()).min(self.clock.step()));
            // The clock is read here so that, if the process was stopped during the pause, that
            // time is not counted as part of the next blocking lookup.
            self.clock.now();
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    fn attempt(&mut self, found: ServerAddress) -> Result<(Roster, TcpListener), JoinError> {
        self.root = found.address;
        address::split(&self.root)?;
        let mut dialled = Err(io::Error::other("the name has no address").into());
        for address in self.root.to_socket_addrs().inspect_err(|_| self.clock.count_blocking())? {
            if matches!(dialled, Err(JoinError::Transient(_))) {
                dialled = self.dial(address);
            }
        }
        let mut link = dialled?;
        let Ends { own, peer: root } = link.ends()?;
        let (listener, address) = self.listen(own)?;
        let (&RankConfig { rank, world_size, .. }, timeout) =
            (&self.config, self.config.settings.timeout);
        let identity = LaunchIdentity { launch_id: found.launch_id, job: self.launch.job.clone() };
        link.say(&Control::Join { identity, rank, world_size, address, timeout });

        let mut roster = self.await_roster(&mut link)?;
        for address in &mut roster.addresses {
            // In a job that spans hosts, a loopback address belongs to a rank on the server's host.
            // So this rank reaches it at the IP address by which it reached the server.
            if address.ip().is_unspecified() {
                *address = root;
            } else if is_loopback(address.ip()) && !is_loopback(root.ip()) {
                address.set_ip(root.ip());
            }
        }
        Ok((roster, listener))
    }

    /// Connects to `address`, and returns the link once it has passed the handshake.
    fn dial(&self, address: SocketAddr) -> Result<Link, JoinError> {
        let attempt_timeout = self.clock.left().clamp(Duration::from_millis(10), ATTEMPT_TIMEOUT);
        let longest = attempt_timeout.min(self.config.settings.timeout / 2);
        let stream = TcpStream::connect_timeout(&address, longest)
            .inspect_err(|_| self.clock.count_blocking())?;
        // If nobody listens on a port of this host yet, the system may give that very port to the
        // socket that dials it, which then connects to itself.
        if stream.local_addr()? == address {
            return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        }
        stream.set_nonblocking(true)?;
        let (stream, start) = (mio::net::TcpStream::from_std(stream), self.clock.now());
        let mut link = Link::dialled(stream, self.config.security, &self.reactor.registrar)?;
        while self.clock.now() - start < attempt_timeout {
            self.config.check()?;
            self.reactor.sleep(TICK.min(self.clock.step()));
            match link.establish() {
                Ok(true) => return Ok(link),
                Ok(false) => {}
                Err(Fault::Io(error)) => return Err(error.into()),
                Err(fault) => return Err(self.refused(fault.to_string())),
            }
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, "it does not answer").into())
    }

    fn cannot_join(&self, error: io::Error) -> CommError {
        match &self.launch.rendezvous {
            Rendezvous::Published { .. } => cannot_reach(0, &self.root, error),
            rendezvous => cannot_reach(0, rendezvous, error),
        }
    }

    fn refused(&self, reason: impl Into<String>) -> JoinError {
        JoinError::Fatal(self.cannot_join(io::Error::other(reason.into())))
    }

    /// This rank's listener and the address to advertise, given its `own` end of the link to the
    /// server.
    fn listen(&self, mut own: SocketAddr) -> Result<(TcpListener, SocketAddr), JoinError> {
        let settings = &self.config.settings;
        own.set_port(0);
        own = settings.interface()?.map_or(own, |ip| (ip, 0).into());
        let (root_host, _) = address::split(&self.root)?;
        let listener = match &self.listener {
            Some(listener) => listener.try_clone()?,
            // A name that is loopback here may be how other hosts reach this one.
            None if is_loopback(own.ip()) && address::is_name(root_host) => listen_everywhere(0)?,
            None => address::bind(own).map_err(|error| cannot_listen(own, error))?,
        };
        match address::of(&listener)? {
            bound if bound.ip().is_unspecified() => own.set_port(bound.port()),
            bound => own = bound,
        }
        Ok((listener, own))
    }

    fn await_roster(&self, link: &mut Link) -> Result<Roster, JoinError> {
        let (ranks, mut missing_ranks) = (self.config.world_size, MissingRanks::default());
        // An address from a store may be left over from an earlier launch.
        let may_be_stale = matches!(self.launch.rendezvous, Rendezvous::Published { .. });
        let error = loop {
            self.config.check()?;
            if self.clock.left().is_zero() {
                break timed_out(&self.config, &missing_ranks);
            }
            match link.read_control() {
                Ok(Some(Control::Formed(roster))) if roster.fits(ranks) => return Ok(roster),
                Ok(Some(Control::Missing(news))) => missing_ranks = news,
                Ok(Some(Control::Abort(error))) => return Err(error.into()),
                Ok(Some(Control::Refused(why))) if may_be_stale => Err(io::Error::other(why))?,
                Ok(Some(Control::Refused(why))) => return Err(self.refused(why)),
                Ok(Some(Control::Tampered)) => {
                    let own = link.ends().map(|ends| ends.own.to_string()).unwrap_or_default();
                    return Err(tampered(self.config.rank, own, missing_ranks.server).into());
                }
                Ok(Some(_)) => return Err(self.refused("it speaks out of turn")),
                Ok(None) => {
                    // If the write fails, the next read fails too, after any last message of the
                    // server.
                    link.flush().ok();
                    let pause = TICK.min(self.clock.step());
                    self.reactor.sleep(if link.is_busy() { Duration::ZERO } else { pause });
                }
                Err(Fault::Io(error)) if is_tampering(&error) => {
                    break tampered(missing_ranks.server, &self.root, self.config.rank);
                }
                Err(Fault::Io(_)) => {
                    return Err(gone_early(missing_ranks.server, &self.root).into());
                }
                Err(fault) => return Err(self.refused(fault.to_string())),
            }
        };
        link.say(&Control::Abort(error.clone()));
        link.flush().ok();
        Err(error.into())
    }
}

impl Roster {
    fn fits(&self, ranks: usize) -> bool {
        self.addresses.len() == ranks
            && self.hosts.len() == ranks
            && self.hosts.iter().all(|&host| host < ranks)
    }
}
