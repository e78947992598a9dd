//! Forming a job: every rank reports to rank 0, which hands out the addresses and hangs up.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    io,
    net::{SocketAddr, TcpListener},
    time::{Duration, Instant},
};

use comm_core::{CommError, CommResult};

use crate::{
    address::{self, cannot_listen, cannot_reach},
    door::{Door, refuse},
    link::{Fault, Link},
    protocol::{Control, Roster},
    reactor::Reactor,
};

const TICK: Duration = Duration::from_millis(20);

/// The place that a process asks for.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) timeout: Duration,
}

/// A rank that knows all its peers, and has no link to any yet.
pub(crate) struct Formed {
    pub(crate) seat: Seat,
    pub(crate) roster: Roster,
    pub(crate) reactor: Reactor,
    pub(crate) door: Door,
}

fn timed_out(seat: Seat, missing: &[usize]) -> CommError {
    let seconds = seat.timeout.as_secs_f64();
    let Some(&peer) = missing.first() else {
        let detail = format!("rank 0 did not answer rank {} within {seconds} s", seat.rank);
        return CommError::Timeout { peer: 0, detail };
    };
    let (count, ranks, shown) = (missing.len(), seat.world_size, &missing[..missing.len().min(64)]);
    let detail = format!("{count} of {ranks} ranks did not join within {seconds} s: {shown:?}");
    CommError::Timeout { peer, detail }
}

struct Guest {
    link: Link,
    address: SocketAddr,
    timeout: Duration,
}

struct Host {
    seat: Seat,
    address: SocketAddr,
    reactor: Reactor,
    door: Door,
    guests: BTreeMap<usize, Guest>,
}

pub(crate) fn host(seat: Seat, listener: TcpListener) -> CommResult<Formed> {
    let address = address::of(&listener)?;
    let mut reactor = Reactor::new().map_err(|error| cannot_listen(address, error))?;
    let door = Door::new(listener, seat.timeout, &mut reactor);
    let door = door.map_err(|error| cannot_listen(address, error))?;
    let mut host = Host { seat, address, reactor, door, guests: BTreeMap::new() };

    let outcome = host.gather();
    host.farewell(&outcome.clone().map_or_else(Control::Abort, Control::Formed));
    Ok(Formed { seat, roster: outcome?, reactor: host.reactor, door: host.door })
}

impl Host {
    fn gather(&mut self) -> CommResult<Roster> {
        let start = Instant::now();
        let mut announced = (0, start);
        while self.guests.len() + 1 < self.seat.world_size {
            let absent = |rank: &usize| !self.guests.contains_key(rank);
            let missing: Vec<_> = (1..self.seat.world_size).filter(absent).collect();
            if start.elapsed() >= self.seat.timeout {
                return Err(timed_out(self.seat, &missing));
            }
            // A guest whose own timeout comes first must know who was missing.
            if announced.0 != self.guests.len() && announced.1.elapsed() >= TICK {
                announced = (self.guests.len(), Instant::now());
                let news = Control::Missing(missing);
                self.guests.values_mut().for_each(|guest| guest.link.say(&news));
            }
            self.guests.iter_mut().try_for_each(|(&rank, guest)| guest.tend(rank))?;
            self.reactor.wait(TICK).map_err(|error| cannot_listen(self.address, error))?;
            for (link, control) in self.door.arrivals(&mut self.reactor) {
                self.admit(link, control)?;
            }
        }
        let guests = || self.guests.values();
        Ok(Roster {
            job: RandomState::new().hash_one(std::process::id()),
            addresses: [self.address].into_iter().chain(guests().map(|g| g.address)).collect(),
            timeout: guests().map(|guest| guest.timeout).fold(self.seat.timeout, Duration::min),
        })
    }

    fn admit(&mut self, mut link: Link, control: Control) -> CommResult<()> {
        let Control::Join { rank, world_size, address, timeout } = control else {
            refuse(link, "this job has not formed yet".into());
            return Ok(());
        };
        let ranks = self.seat.world_size;
        let error = if world_size != ranks {
            let [expected, found] = [ranks, world_size].map(|n| format!("a world size of {n}"));
            CommError::Mismatch { rank: 0, expected, peer: rank, found }
        } else if rank >= ranks {
            CommError::InvalidConfig(format!("a process claims rank {rank} in a job of {ranks}"))
        } else if rank == 0 || self.guests.contains_key(&rank) {
            CommError::InvalidConfig(format!("two processes claim rank {rank}"))
        } else {
            self.guests.insert(rank, Guest { link, address, timeout });
            return Ok(());
        };
        link.say(&Control::Abort(error.clone()));
        link.flush().ok();
        Err(error)
    }

    /// Sends every guest a last message. One that cannot take it is found out by the liveness links.
    fn farewell(&mut self, last: &Control) {
        let start = Instant::now();
        self.guests.values_mut().for_each(|guest| guest.link.say(last));
        loop {
            self.guests.retain(|_, guest| guest.link.flush().is_ok() && !guest.link.is_flushed());
            let over = self.guests.is_empty() || start.elapsed() >= self.seat.timeout;
            if over || self.reactor.wait(TICK).is_err() {
                return;
            }
        }
    }
}

impl Guest {
    fn tend(&mut self, rank: usize) -> CommResult<()> {
        match self.link.hear().and_then(|heard| self.link.flush().map(|()| heard)) {
            Ok(None) => Ok(()),
            Ok(Some(Control::Abort(error))) => Err(error),
            Ok(Some(_)) | Err(_) => Err(gone_early(rank, self.address)),
        }
    }
}

fn gone_early(peer: usize, address: impl std::fmt::Display) -> CommError {
    CommError::Disconnected { peer, detail: format!("({address}) hung up before the job formed") }
}

pub(crate) fn join(seat: Seat, listener: Option<TcpListener>, root: &str) -> CommResult<Formed> {
    let deadline = Instant::now() + seat.timeout;
    let unreachable = |error: io::Error| cannot_reach(0, root, error);
    let stream = address::dial(root, deadline).map_err(|error| {
        let seconds = seat.timeout.as_secs_f64();
        unreachable(io::Error::new(error.kind(), format!("{error}, after {seconds} s of trying")))
    })?;
    let mut own = stream.local_addr().map_err(unreachable)?;
    let root_address = stream.peer_addr().map_err(unreachable)?;

    // Without an address of its own, a rank uses the one through which it reached rank 0.
    own.set_port(0);
    let listener = listener.map_or_else(|| address::listen(&own.to_string()), Ok)?;
    match address::of(&listener)? {
        bound if bound.ip().is_unspecified() => own.set_port(bound.port()),
        bound => own = bound,
    }

    let mut reactor = Reactor::new().map_err(unreachable)?;
    stream.set_nonblocking(true).map_err(unreachable)?;
    let link = Link::new(mio::net::TcpStream::from_std(stream), &mut reactor);
    let mut link = link.map_err(unreachable)?;
    let Seat { rank, world_size, timeout } = seat;
    link.say(&Control::Join { rank, world_size, address: own, timeout });

    let mut missing = Vec::new();
    let mut roster = loop {
        match link.hear() {
            Ok(Some(Control::Formed(roster))) if roster.addresses.len() == world_size => {
                break roster;
            }
            Ok(Some(Control::Missing(ranks))) => missing = ranks,
            Ok(Some(Control::Abort(error))) => return Err(error),
            Ok(Some(Control::Refused(why))) => return Err(unreachable(io::Error::other(why))),
            Ok(Some(_)) => return Err(unreachable(Fault::unexpected("a message").into_io())),
            Ok(None) => {
                // A failed write also ends the reading, after any last words.
                link.flush().ok();
                reactor.wait(TICK).map_err(unreachable)?;
            }
            Err(Fault::Io(_)) => return Err(gone_early(0, root)),
            Err(fault) => return Err(unreachable(fault.into_io())),
        }
        if Instant::now() >= deadline {
            let error = timed_out(seat, &missing);
            link.say(&Control::Abort(error.clone()));
            link.flush().ok();
            return Err(error);
        }
    };
    roster.addresses[0] = root_address;
    let door = Door::new(listener, timeout, &mut reactor);
    Ok(Formed { seat, roster, door: door.map_err(|error| cannot_listen(own, error))?, reactor })
}
