//! The side of every rank but the one at which the job meets.

use std::{
    io,
    net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::Duration,
};

use comm_core::{CommError, CommResult, transport::Alarm, wire::Fault};

use super::{Formed, Seat, TICK, gone_early, timed_out};
use crate::{
    address::{self, cannot_listen, cannot_reach, is_loopback},
    clock::Clock,
    door::Door,
    launch::{Launch, Meeting, Notice},
    link::{Link, tampered},
    open_files,
    protocol::{Absence, Control, Roster, Ticket},
    reactor::Reactor,
    secure::is_tampering,
    settings::listen_everywhere,
};

/// How long one address may take to connect, and again to shake hands, before the next is tried.
const PATIENCE: Duration = Duration::from_secs(3);

/// Why an attempt to join has ended.
enum Setback {
    /// The host may not be there yet, or the address may be an old one.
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

struct Guest<'a> {
    seat: Seat,
    launch: &'a Launch,
    clock: Clock,
    reactor: Reactor,
    /// A listener on an address that the user chose.
    listener: Option<TcpListener>,
    /// Where the host was last said to be.
    root: String,
}

pub(crate) fn join(
    seat: Seat,
    listener: Option<TcpListener>,
    launch: &Launch,
) -> CommResult<Formed> {
    let (root, timeout) = (launch.meeting.to_string(), seat.settings.timeout);
    let reactor = Reactor::new().map_err(|error| cannot_reach(0, &root, error))?;
    let mut guest = Guest { seat, launch, clock: Clock::start(timeout), reactor, listener, root };
    let (roster, listener) = guest.persist()?;
    let Guest { seat, reactor, .. } = guest;
    let door = Door::new(listener, &seat, reactor.registrar.clone());
    let door = door.map_err(|error| cannot_listen(roster.addresses[seat.rank], error))?;
    Ok(Formed { seat, roster, reactor, door })
}

impl Guest<'_> {
    /// Makes attempts until the timeout.
    fn persist(&mut self) -> CommResult<(Roster, TcpListener)> {
        let (meeting, timeout) = (&self.launch.meeting, self.seat.settings.timeout);
        let mut notices = meeting.notices(timeout).map_err(|error| meeting.lost(error))?;
        let mut pause = Duration::from_millis(2);
        loop {
            self.seat.check()?;
            let notice = notices().map_err(|error| meeting.lost(error))?;
            let error = match notice.map(|notice| self.attempt(notice)) {
                Some(Ok(joined)) => return Ok(joined),
                Some(Err(Setback::Lasting(error))) => return Err(error),
                Some(Err(Setback::Passing(error))) => error,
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
            self.clock.now();
            pause = (pause * 2).min(Duration::from_millis(200));
        }
    }

    fn attempt(&mut self, notice: Notice) -> Result<(Roster, TcpListener), Setback> {
        self.root = notice.address;
        address::split(&self.root)?;
        let mut knocked = Err(io::Error::other("the name has no address").into());
        for address in self.root.to_socket_addrs().inspect_err(|_| self.clock.count_blocking())? {
            if matches!(knocked, Err(Setback::Passing(_))) {
                knocked = self.knock(address);
            }
        }
        let mut link = knocked?;
        let [own, root] = link.ends()?;
        let (listener, address) = self.listen(own)?;
        let (&Seat { rank, world_size, .. }, timeout) = (&self.seat, self.seat.settings.timeout);
        let ticket = Ticket { drawn: notice.drawn, job: self.launch.job.clone() };
        link.say(&Control::Join { ticket, rank, world_size, address, timeout });

        let mut roster = self.await_roster(&mut link)?;
        for address in &mut roster.addresses {
            // The loopback addresses of a job that spans hosts are those of the machine where it meets.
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
        let patience = self.clock.left().clamp(Duration::from_millis(10), PATIENCE);
        let longest = patience.min(self.seat.settings.timeout / 2);
        let stream = TcpStream::connect_timeout(&address, longest)
            .inspect_err(|_| self.clock.count_blocking())?;
        // A socket that dials a free port of its own host can be given that very port.
        if stream.local_addr()? == address {
            return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        }
        stream.set_nonblocking(true)?;
        let (stream, start) = (mio::net::TcpStream::from_std(stream), self.clock.now());
        let mut link = Link::dialled(stream, self.seat.terms, &self.reactor.registrar)?;
        while self.clock.now() - start < patience {
            self.seat.check()?;
            self.reactor.sleep(TICK.min(self.clock.step()));
            match link.establish() {
                Ok(true) => return Ok(link),
                Ok(false) => {}
                Err(Fault::Io(error)) => return Err(error.into()),
                Err(fault) => return Err(self.turned_away(fault.to_string())),
            }
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, "it does not answer").into())
    }

    fn cannot_join(&self, error: io::Error) -> CommError {
        match &self.launch.meeting {
            Meeting::Posted { .. } => cannot_reach(0, &self.root, error),
            meeting => cannot_reach(0, meeting, error),
        }
    }

    fn turned_away(&self, reason: impl Into<String>) -> Setback {
        Setback::Lasting(self.cannot_join(io::Error::other(reason.into())))
    }

    /// This rank's listener and the address to advertise, given its `own` end of the link to the host.
    fn listen(&self, mut own: SocketAddr) -> Result<(TcpListener, SocketAddr), Setback> {
        let settings = &self.seat.settings;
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

    fn await_roster(&self, link: &mut Link) -> Result<Roster, Setback> {
        let (ranks, mut absence) = (self.seat.world_size, Absence::default());
        // An address from a board may be left over from an earlier launch.
        let is_hearsay = matches!(self.launch.meeting, Meeting::Posted { .. });
        let error = loop {
            self.seat.check()?;
            if self.clock.left().is_zero() {
                break timed_out(&self.seat, &absence);
            }
            match link.hear() {
                Ok(Some(Control::Formed(roster))) if roster.fits(ranks) => return Ok(roster),
                Ok(Some(Control::Missing(news))) => absence = news,
                Ok(Some(Control::Abort(error))) => return Err(error.into()),
                Ok(Some(Control::Refused(why))) if is_hearsay => Err(io::Error::other(why))?,
                Ok(Some(Control::Refused(why))) => return Err(self.turned_away(why)),
                Ok(Some(Control::Tampered)) => {
                    let own = link.ends().map(|[own, _]| own.to_string()).unwrap_or_default();
                    return Err(tampered(self.seat.rank, own, absence.host).into());
                }
                Ok(Some(_)) => return Err(self.turned_away("it speaks out of turn")),
                Ok(None) => {
                    // A failed write also ends the reading, after any last words.
                    link.flush().ok();
                    let nap = TICK.min(self.clock.step());
                    self.reactor.sleep(if link.is_busy() { Duration::ZERO } else { nap });
                }
                Err(Fault::Io(error)) if is_tampering(&error) => {
                    break tampered(absence.host, &self.root, self.seat.rank);
                }
                Err(Fault::Io(_)) => return Err(gone_early(absence.host, &self.root).into()),
                Err(fault) => return Err(self.turned_away(fault.to_string())),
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
