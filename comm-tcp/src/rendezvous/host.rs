//! Rank 0's side.

use std::{
    collections::{BTreeMap, HashMap},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    time::{Duration, Instant},
};

use comm_core::{CommError, CommResult, transport::Alarm};

use super::{Formed, Seat, TICK, gone_early, timed_out};
use crate::{
    address::{self, cannot_listen},
    door::Door,
    launch::Meeting,
    link::{Link, random},
    protocol::{Control, Roster},
    reactor::Reactor,
};

struct Guest {
    link: Link,
    address: SocketAddr,
    timeout: Duration,
    /// Whether it is on rank 0's host.
    is_near: bool,
}

struct Host {
    seat: Seat,
    ticket: u64,
    address: SocketAddr,
    reactor: Reactor,
    door: Door,
    guests: BTreeMap<usize, Guest>,
}

/// Listens where the guests will look, and hosts them.
pub(crate) fn convene(seat: Seat, meeting: &Meeting) -> CommResult<Formed> {
    let (board, name) = match meeting {
        Meeting::At { address, ticket } => {
            let listener = seat.settings.listen(address)?;
            return host(seat, listener, *ticket);
        }
        Meeting::Posted { board, host } => (board, host),
    };
    let listener = seat.settings.listen(&address::join(name, 0))?;
    let name = seat.settings.interface()?.map_or(name.clone(), |ip| ip.to_string());
    let address = address::join(&name, address::of(&listener)?.port());
    let post = || {
        let (mut open, ticket) =
            (board.open(seat.settings.timeout)?, u64::from_le_bytes(random()?));
        open.post(&format!("{ticket}@{address}")).map(|()| (open, ticket))
    };
    let (_posted, ticket) = post().map_err(|error| cannot_listen(board, error))?;
    host(seat, listener, ticket)
}

/// Waits for every rank that shows this `ticket`.
pub(crate) fn host(seat: Seat, listener: TcpListener, ticket: u64) -> CommResult<Formed> {
    let (address, settings) = (address::of(&listener)?, &seat.settings);
    let reactor = Reactor::new().map_err(|error| cannot_listen(address, error))?;
    let door =
        Door::new(listener, settings.timeout, settings.secret.clone(), reactor.registrar.clone());
    let door = door.map_err(|error| cannot_listen(address, error))?;
    let mut host = Host { seat, ticket, address, reactor, door, guests: BTreeMap::new() };

    let outcome = host.gather();
    host.farewell(&outcome.clone().map_or_else(Control::Abort, Control::Formed));
    let mut roster = outcome?;
    roster.addresses[0] = address;
    Ok(Formed { seat: host.seat, roster, reactor: host.reactor, door: host.door })
}

impl Host {
    fn gather(&mut self) -> CommResult<Roster> {
        let interface =
            self.seat.settings.interface()?.filter(|_| self.address.ip().is_unspecified());
        let own = (interface.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), self.address.port()).into();
        let start = Instant::now();
        let mut announced = (0, start);
        while self.guests.len() + 1 < self.seat.world_size {
            let absent = |rank: &usize| !self.guests.contains_key(rank);
            let missing: Vec<_> = (1..self.seat.world_size).filter(absent).collect();
            if start.elapsed() >= self.seat.settings.timeout {
                return Err(timed_out(&self.seat, &missing));
            }
            // A guest whose own timeout comes first must know who was missing.
            if announced.0 != self.guests.len() && announced.1.elapsed() >= TICK {
                announced = (self.guests.len(), Instant::now());
                let news = Control::Missing(missing);
                self.guests.values_mut().for_each(|guest| guest.link.say(&news));
            }
            self.guests.iter_mut().try_for_each(|(&rank, guest)| guest.tend(rank))?;
            self.reactor.sleep(TICK);
            for (link, control) in self.door.arrivals() {
                self.admit(link, control)?;
            }
        }
        let guests = || self.guests.values();
        let mut lowest = HashMap::new();
        let hosts = self.guests.iter().map(|(&rank, guest)| {
            if guest.is_near { 0 } else { *lowest.entry(guest.address.ip()).or_insert(rank) }
        });
        Ok(Roster {
            job: u64::from_le_bytes(random().map_err(|error| cannot_listen(self.address, error))?),
            addresses: [own].into_iter().chain(guests().map(|guest| guest.address)).collect(),
            hosts: [0].into_iter().chain(hosts).collect(),
            timeout: guests()
                .map(|guest| guest.timeout)
                .fold(self.seat.settings.timeout, Duration::min),
        })
    }

    fn admit(&mut self, mut link: Link, control: Control) -> CommResult<()> {
        let (rank, world_size, address, timeout) = match control {
            Control::Join { ticket, rank, world_size, address, timeout }
                if ticket == self.ticket =>
            {
                (rank, world_size, address, timeout)
            }
            _ => {
                link.refuse("this port belongs to another job".into());
                return Ok(());
            }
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
            let same_host = |[own, theirs]: [SocketAddr; 2]| {
                own.ip() == theirs.ip() || address::is_loopback(theirs.ip())
            };
            let is_near = link.ends().is_ok_and(same_host);
            self.guests.insert(rank, Guest { link, address, timeout, is_near });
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
            self.guests
                .retain(|_, guest| guest.link.flush().is_ok() && !guest.link.session.is_flushed());
            if self.guests.is_empty() || start.elapsed() >= self.seat.settings.timeout {
                return;
            }
            self.reactor.sleep(TICK);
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
