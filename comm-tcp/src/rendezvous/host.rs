//! The side of the rank at which the job meets.

use std::{
    collections::{BTreeMap, HashMap},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    time::Duration,
};

use comm_core::{CommError, CommResult, transport::Alarm, wire::Fault};

use super::{Formed, LONGEST_PAUSE, Seat, TICK, gone_early, timed_out};
use crate::{
    address::{self, cannot_listen},
    clock::Clock,
    door::Door,
    launch::{Launch, Meeting},
    link::{Link, tampered},
    protocol::{Absence, Control, Roster, Ticket},
    random,
    reactor::Reactor,
    secure::is_tampering,
};

/// How long a host that has failed stays, at most, to tell those who are still coming in.
const LINGER: Duration = Duration::from_secs(2);

struct Guest {
    link: Link,
    address: SocketAddr,
    timeout: Duration,
    /// Whether it is on the same machine as the host.
    is_near: bool,
}

struct Host {
    seat: Seat,
    /// What guests must show. Without one, any will do that was not drawn for another launch.
    ticket: Option<Ticket>,
    address: SocketAddr,
    reactor: Reactor,
    door: Door,
    guests: BTreeMap<usize, Guest>,
}

/// Listens where the guests will look, and hosts them.
pub(crate) fn convene(seat: Seat, launch: &Launch) -> CommResult<Formed> {
    let ticket = |drawn| Some(Ticket { drawn, job: launch.job.clone() });
    let (board, name) = match &launch.meeting {
        Meeting::At(address) | Meeting::FirstTask { address, .. } => {
            let listener = seat.settings.listen(address)?;
            return host(seat, listener, ticket(0));
        }
        Meeting::Posted { board, host } => (board, host),
    };
    let listener = seat.settings.listen(&address::join(name, 0))?;
    let name = seat.settings.interface()?.map_or(name.clone(), |ip| ip.to_string());
    let address = address::join(&name, address::of(&listener)?.port());
    let post = || {
        let (mut open, drawn) =
            (board.open(seat.settings.timeout)?, u64::from_le_bytes(random::bytes()?));
        open.post(&format!("{drawn}@{address}")).map(|()| (open, drawn))
    };
    let (_posted, drawn) = post().map_err(|error| cannot_listen(board, error))?;
    host(seat, listener, ticket(drawn))
}

/// Waits for every rank that shows this `ticket`.
pub(crate) fn host(
    seat: Seat,
    listener: TcpListener,
    ticket: Option<Ticket>,
) -> CommResult<Formed> {
    let address = address::of(&listener)?;
    let reactor = Reactor::new().map_err(|error| cannot_listen(address, error))?;
    let door = Door::new(listener, &seat, reactor.registrar.clone());
    let door = door.map_err(|error| cannot_listen(address, error))?;
    let mut host = Host { seat, ticket, address, reactor, door, guests: BTreeMap::new() };

    let outcome = host.gather();
    let last = outcome.clone().map_or_else(Control::Abort, Control::Formed);
    host.farewell(&last);
    if outcome.as_ref().is_err_and(|error| !matches!(error, CommError::Timeout { .. })) {
        host.turn_latecomers_away(&last);
    }
    let mut roster = outcome?;
    roster.addresses[host.seat.rank] = address;
    Ok(Formed { seat: host.seat, roster, reactor: host.reactor, door: host.door })
}

impl Host {
    fn gather(&mut self) -> CommResult<Roster> {
        let interface =
            self.seat.settings.interface()?.filter(|_| self.address.ip().is_unspecified());
        let own = (interface.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), self.address.port()).into();
        let clock = Clock::start(self.seat.settings.timeout);
        let (mut announced, mut announced_at) = (Absence::default(), Duration::ZERO);
        while self.guests.len() + 1 < self.seat.world_size {
            self.seat.check()?;
            let absence = self.absence();
            if clock.left().is_zero() {
                return Err(timed_out(&self.seat, &absence));
            }
            // A guest whose own timeout comes first must know who was missing.
            if absence != announced && clock.now() - announced_at >= TICK {
                let news = Control::Missing(absence.clone());
                self.guests.values_mut().for_each(|guest| guest.link.say(&news));
                (announced, announced_at) = (absence, clock.now());
            }
            self.guests.iter_mut().try_for_each(|(&rank, guest)| guest.tend(rank, &self.seat))?;
            self.reactor.sleep(TICK.min(clock.step()));
            for (link, control) in self.door.arrivals()? {
                self.admit(link, control)?;
            }
        }
        self.roster(own)
    }

    fn absence(&self) -> Absence {
        let absent = |rank: &usize| *rank != self.seat.rank && !self.guests.contains_key(rank);
        Absence {
            host: self.seat.rank,
            missing: (0..self.seat.world_size).filter(absent).collect(),
            refusal: self.door.last_refusal().map(Into::into),
        }
    }

    fn roster(&self, own: SocketAddr) -> CommResult<Roster> {
        let guests = || (0..self.seat.world_size).map(|rank| self.guests.get(&rank));
        let mut lowest = HashMap::new();
        let hosts = guests().enumerate().map(|(rank, guest)| {
            let elsewhere = guest.filter(|guest| !guest.is_near).map(|guest| guest.address.ip());
            *lowest.entry(elsewhere).or_insert(rank)
        });
        let timeouts = guests().flatten().map(|guest| guest.timeout);
        Ok(Roster {
            job: u64::from_le_bytes(
                random::bytes().map_err(|error| cannot_listen(self.address, error))?,
            ),
            addresses: guests().map(|guest| guest.map_or(own, |guest| guest.address)).collect(),
            hosts: hosts.collect(),
            timeout: timeouts.fold(self.seat.settings.timeout, Duration::min),
        })
    }

    fn honours(&self, ticket: &Ticket) -> bool {
        self.ticket.as_ref().map_or(ticket.drawn == 0, |own| own == ticket)
    }

    fn admit(&mut self, link: Link, control: Control) -> CommResult<()> {
        let (rank, world_size, address, timeout) = match control {
            Control::Join { ticket, rank, world_size, address, timeout }
                if self.honours(&ticket) =>
            {
                (rank, world_size, address, timeout)
            }
            _ => {
                let job = self.ticket.as_ref().and_then(|ticket| ticket.job.as_ref());
                let which = job.map_or(String::new(), |job| format!(", with {job}"));
                self.door.refuse(link, format!("this port belongs to another job{which}"));
                return Ok(());
            }
        };
        let ranks = self.seat.world_size;
        let error = if world_size != ranks {
            let [expected, found] = [ranks, world_size].map(|n| format!("a world size of {n}"));
            CommError::Mismatch { rank: self.seat.rank, expected, peer: rank, found }
        } else if rank >= ranks {
            CommError::InvalidConfig(format!("a process claims rank {rank} in a job of {ranks}"))
        } else if rank == self.seat.rank || self.guests.contains_key(&rank) {
            CommError::InvalidConfig(format!("two processes claim rank {rank}"))
        } else {
            let same_host = |[own, theirs]: [SocketAddr; 2]| {
                own.ip() == theirs.ip() || address::is_loopback(theirs.ip())
            };
            let is_near = link.ends().is_ok_and(same_host);
            self.guests.insert(rank, Guest { link, address, timeout, is_near });
            return Ok(());
        };
        link.close_with(&Control::Abort(error.clone()));
        Err(error)
    }

    /// Sends every guest a last message. One that cannot take it is found out by the liveness links.
    fn farewell(&mut self, last: &Control) {
        let clock = Clock::start(self.seat.settings.timeout);
        self.guests.values_mut().for_each(|guest| guest.link.say(last));
        loop {
            self.guests
                .retain(|_, guest| guest.link.flush().is_ok() && !guest.link.session.is_flushed());
            if self.guests.is_empty() || clock.left().is_zero() {
                return;
            }
            self.reactor.sleep(TICK.min(clock.step()));
        }
    }

    /// Those in the backlog, or between two attempts, would otherwise try until their timeout, and
    /// never learn why.
    fn turn_latecomers_away(&mut self, abort: &Control) {
        let clock = Clock::start(LINGER);
        let mut last_caller = Duration::ZERO;
        while clock.now() - last_caller < LONGEST_PAUSE + 2 * TICK && !clock.left().is_zero() {
            if self.door.has_callers() {
                last_caller = clock.now();
            }
            let Ok(arrivals) = self.door.arrivals() else { return };
            for (link, control) in arrivals {
                if matches!(control, Control::Join { ticket, .. } if self.honours(&ticket)) {
                    link.close_with(abort);
                }
            }
            self.reactor.sleep(TICK);
        }
    }
}

impl Guest {
    fn tend(&mut self, rank: usize, host: &Seat) -> CommResult<()> {
        match self.link.hear().and_then(|heard| self.link.flush().map(|()| heard)) {
            Ok(None) => Ok(()),
            Ok(Some(Control::Abort(error))) => Err(error),
            Err(Fault::Io(error)) if is_tampering(&error) => {
                Err(tampered(rank, self.address, host.rank))
            }
            Ok(Some(_)) | Err(_) => Err(gone_early(rank, self.address)),
        }
    }
}
