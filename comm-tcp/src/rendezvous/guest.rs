//! The side of every rank but 0.

use std::{
    io,
    net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::{Duration, Instant},
};

use comm_core::{CommError, CommResult, transport::Alarm, wire::Fault};

use super::{Formed, Seat, TICK, gone_early, timed_out};
use crate::{
    address::{self, cannot_listen, cannot_reach, is_loopback},
    door::Door,
    launch::Meeting,
    link::Link,
    protocol::{Control, Roster},
    reactor::Reactor,
    settings::listen_everywhere,
};

/// How long one address may take to connect, and again to shake hands, before the next is tried.
const PATIENCE: Duration = Duration::from_secs(3);

/// Why an attempt to join has ended.
enum Setback {
    /// Rank 0 may not be there yet, or the address may be an old one.
    Passing(io::Error),
    Lasting(CommError),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Passing(error)
    }
}

impl From<CommError> for Setback {
    fn from(error: CommError) -> Self {
        Self::Lasting(error)
    }
}

struct Guest {
    seat: Seat,
    deadline: Instant,
    reactor: Reactor,
    /// A listener on an address that the user chose.
    listener: Option<TcpListener>,
    /// Where rank 0 was last said to be.
    root: String,
    /// Whether that came from a board, where it may be left over from an earlier launch.
    is_hearsay: bool,
}

pub(crate) fn join(
    seat: Seat,
    listener: Option<TcpListener>,
    meeting: &Meeting,
) -> CommResult<Formed> {
    let (root, timeout) = (meeting.to_string(), seat.settings.timeout);
    let deadline = Instant::now() + timeout;
    let reactor = Reactor::new().map_err(|error| cannot_reach(0, &root, error))?;
    let mut notices = meeting.notices(timeout).map_err(|error| cannot_reach(0, &root, error))?;
    let is_hearsay = matches!(meeting, Meeting::Posted { .. });
    let mut guest = Guest { seat, deadline, reactor, listener, root, is_hearsay };

    let mut pause = Duration::from_millis(2);
    let (roster, listener) = loop {
        let notice = notices().map_err(|error| cannot_reach(0, meeting.to_string(), error))?;
        let error = match notice.map(|(ticket, root)| guest.attempt(ticket, root)) {
            Some(Ok(joined)) => break joined,
            Some(Err(Setback::Lasting(error))) => return Err(error),
            Some(Err(Setback::Passing(error))) => error,
            None => io::Error::new(io::ErrorKind::TimedOut, "it has posted no address"),
        };
        if guest.left().is_zero() {
            let text = format!("{error}, after {} s of trying", timeout.as_secs_f64());
            return Err(cannot_reach(0, guest.root, io::Error::new(error.kind(), text)));
        }
        thread::sleep(pause.min(guest.left()));
        pause = (pause * 2).min(Duration::from_millis(200));
    };
    let Guest { seat, reactor, .. } = guest;
    let door =
        Door::new(listener, timeout, seat.settings.secret.clone(), reactor.registrar.clone());
    let door = door.map_err(|error| cannot_listen(roster.addresses[seat.rank], error))?;
    Ok(Formed { seat, roster, reactor, door })
}

impl Guest {
    fn left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    fn attempt(&mut self, ticket: u64, root: String) -> Result<(Roster, TcpListener), Setback> {
        self.root = root;
        address::split(&self.root)?;
        let mut knocked = Err(io::Error::other("the name has no address").into());
        for address in self.seat.settings.permitted(self.root.to_socket_addrs()?.collect())? {
            if matches!(knocked, Err(Setback::Passing(_))) {
                knocked = self.knock(address);
            }
        }
        let mut link = knocked?;
        let [own, root] = link.ends()?;
        let (listener, address) = self.listen(own)?;
        let (&Seat { rank, world_size, .. }, timeout) = (&self.seat, self.seat.settings.timeout);
        link.say(&Control::Join { ticket, rank, world_size, address, timeout });

        let mut roster = self.await_roster(&mut link)?;
        for address in &mut roster.addresses {
            // The loopback addresses of a job that spans hosts are those of rank 0's host.
            if address.ip().is_unspecified() {
                *address = root;
            } else if is_loopback(address.ip()) && !is_loopback(root.ip()) {
                address.set_ip(root.ip());
            }
        }
        Ok((roster, listener))
    }

    /// A link that has passed the handshake.
    fn knock(&self, address: SocketAddr) -> Result<Link, Setback> {
        let patience = self.left().clamp(Duration::from_millis(10), PATIENCE);
        let stream = TcpStream::connect_timeout(&address, patience)?;
        // A socket that dials a free port of its own host can be given that very port.
        if stream.local_addr()? == address {
            return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        }
        stream.set_nonblocking(true)?;
        let (stream, start) = (mio::net::TcpStream::from_std(stream), Instant::now());
        let mut link = Link::dialled(stream, &self.seat.settings.secret, &self.reactor.registrar)?;
        while !link.is_trusted() {
            if start.elapsed() >= patience {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "it does not answer").into());
            }
            self.reactor.sleep(TICK);
            match link.hear().and_then(|_| link.flush()) {
                Ok(()) => {}
                Err(Fault::Io(error)) => return Err(error.into()),
                Err(fault) => return Err(self.turned_away(fault.to_string())),
            }
        }
        Ok(link)
    }

    fn turned_away(&self, reason: String) -> Setback {
        let error = io::Error::other(reason);
        Setback::Lasting(cannot_reach(0, &self.root, error))
    }

    /// This rank's listener and the address to advertise, given its `own` end of the link to rank 0.
    fn listen(&self, mut own: SocketAddr) -> Result<(TcpListener, SocketAddr), Setback> {
        let settings = &self.seat.settings;
        own.set_port(0);
        own = settings.interface()?.map_or(own, |ip| (ip, 0).into());
        let (root_host, _) = address::split(&self.root)?;
        let listener = match &self.listener {
            Some(listener) => listener.try_clone()?,
            // A name that is loopback here may be how other hosts reach this one.
            None if is_loopback(own.ip())
                && address::is_name(root_host)
                && settings.may_leave_loopback() =>
            {
                listen_everywhere(0)?
            }
            None => {
                settings.permitted(vec![own])?;
                address::bind(own).map_err(|error| cannot_listen(own, error))?
            }
        };
        match address::of(&listener)? {
            bound if bound.ip().is_unspecified() => own.set_port(bound.port()),
            bound => own = bound,
        }
        Ok((listener, own))
    }

    fn await_roster(&self, link: &mut Link) -> Result<Roster, Setback> {
        let (ranks, mut missing) = (self.seat.world_size, Vec::new());
        while !self.left().is_zero() {
            match link.hear() {
                Ok(Some(Control::Formed(roster))) if roster.fits(ranks) => return Ok(roster),
                Ok(Some(Control::Missing(ranks))) => missing = ranks,
                Ok(Some(Control::Abort(error))) => return Err(error.into()),
                Ok(Some(Control::Refused(why))) if self.is_hearsay => Err(io::Error::other(why))?,
                Ok(Some(Control::Refused(why))) => return Err(self.turned_away(why)),
                Ok(Some(_)) => return Err(self.turned_away("it speaks out of turn".into())),
                Ok(None) => {
                    // A failed write also ends the reading, after any last words.
                    link.flush().ok();
                    self.reactor.sleep(if link.is_busy() { Duration::ZERO } else { TICK });
                }
                Err(Fault::Io(_)) => return Err(gone_early(0, &self.root).into()),
                Err(fault) => return Err(self.turned_away(fault.to_string())),
            }
        }
        let error = timed_out(&self.seat, &missing);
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
