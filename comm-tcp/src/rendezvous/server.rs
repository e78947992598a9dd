//! The server's side of the rendezvous.

use std::{
    collections::{BTreeMap, HashMap},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    time::Duration,
};

use comm_core::{CommError, CommResult, transport::Alarm, wire::Fault};

use super::{Formed, LONGEST_PAUSE, RankConfig, TICK, gone_early, timed_out};
use crate::{
    acceptor::Acceptor,
    address::{self, cannot_listen},
    clock::Clock,
    launch::{Launch, Rendezvous},
    link::{Ends, Link, tampered},
    protocol::{Control, LaunchIdentity, MissingRanks, Roster},
    random,
    reactor::Reactor,
    secure::is_tampering,
};

/// How long a server that has failed stays, at most, to tell the clients that are still connecting.
const LINGER: Duration = Duration::from_secs(2);

struct Client {
    link: Link,
    address: SocketAddr,
    timeout: Duration,
    /// Whether it runs on the server's host.
    is_local: bool,
}

struct Server {
    config: RankConfig,
    /// The identity that clients must show. If this is `None`, any client is accepted that did not
    /// get the address from a store, since such a client belongs to another launch.
    identity: Option<LaunchIdentity>,
    address: SocketAddr,
    reactor: Reactor,
    acceptor: Acceptor,
    clients: BTreeMap<usize, Client>,
}

/// Listens where the clients will look, publishes the address if the launcher has a store, and
/// serves them.
pub(crate) fn listen_and_serve(config: RankConfig, launch: &Launch) -> CommResult<Formed> {
    let identity = |launch_id| Some(LaunchIdentity { launch_id, job: launch.job.clone() });
    let (store, name) = match &launch.rendezvous {
        Rendezvous::At(address) | Rendezvous::FirstTask { address, .. } => {
            let listener = config.settings.listen(address)?;
            return serve(config, listener, identity(0));
        }
        Rendezvous::Published { store, host: name } => (store, name),
    };
    let listener = config.settings.listen(&address::join(name, 0))?;
    let name = config.settings.interface()?.map_or(name.clone(), |ip| ip.to_string());
    let address = address::join(&name, address::of(&listener)?.port());
    let publish = || {
        let (mut open, launch_id) =
            (store.open(config.settings.timeout)?, u64::from_le_bytes(random::bytes()?));
        open.set(&format!("{launch_id}@{address}")).map(|()| (open, launch_id))
    };
    let (_open_store, launch_id) = publish().map_err(|error| cannot_listen(store, error))?;
    serve(config, listener, identity(launch_id))
}

/// Waits for every rank that shows this `identity`.
pub(crate) fn serve(
    config: RankConfig,
    listener: TcpListener,
    identity: Option<LaunchIdentity>,
) -> CommResult<Formed> {
    let address = address::of(&listener)?;
    let reactor = Reactor::new().map_err(|error| cannot_listen(address, error))?;
    let acceptor = config.acceptor(listener, &reactor);
    let acceptor = acceptor.map_err(|error| cannot_listen(address, error))?;
    let mut server =
        Server { config, identity, address, reactor, acceptor, clients: BTreeMap::new() };

    let outcome = server.await_clients();
    let last = outcome.clone().map_or_else(Control::Abort, Control::Formed);
    server.send_to_all(&last);
    if outcome.as_ref().is_err_and(|error| !matches!(error, CommError::Timeout { .. })) {
        server.refuse_latecomers(&last);
    }
    let mut roster = outcome?;
    roster.addresses[server.config.rank] = address;
    Ok(Formed { config: server.config, roster, reactor: server.reactor, acceptor: server.acceptor })
}

impl Server {
    fn await_clients(&mut self) -> CommResult<Roster> {
        let interface =
            self.config.settings.interface()?.filter(|_| self.address.ip().is_unspecified());
        let own = (interface.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), self.address.port()).into();
        let clock = Clock::start(self.config.settings.timeout);
        let (mut announced, mut announced_at) = (MissingRanks::default(), Duration::ZERO);
        while self.clients.len() + 1 < self.config.world_size {
            self.config.check()?;
            let missing_ranks = self.missing_ranks();
            if clock.left().is_zero() {
                return Err(timed_out(&self.config, &missing_ranks));
            }
            // A client whose own timeout comes first must know who was missing.
            if missing_ranks != announced && clock.now() - announced_at >= TICK {
                let news = Control::Missing(missing_ranks.clone());
                self.clients.values_mut().for_each(|client| client.link.say(&news));
                (announced, announced_at) = (missing_ranks, clock.now());
            }
            self.clients
                .iter_mut()
                .try_for_each(|(&rank, client)| client.poll(rank, &self.config))?;
            self.reactor.sleep(TICK.min(clock.step()));
            for (link, control) in self.acceptor.arrivals()? {
                self.admit(link, control)?;
            }
        }
        self.roster(own)
    }

    fn missing_ranks(&self) -> MissingRanks {
        let absent = |rank: &usize| *rank != self.config.rank && !self.clients.contains_key(rank);
        MissingRanks {
            server: self.config.rank,
            missing: (0..self.config.world_size).filter(absent).collect(),
            refusal: self.acceptor.last_refusal().map(Into::into),
        }
    }

    fn roster(&self, own: SocketAddr) -> CommResult<Roster> {
        let clients = || (0..self.config.world_size).map(|rank| self.clients.get(&rank));
        let mut lowest = HashMap::new();
        let hosts = clients().enumerate().map(|(rank, client)| {
            let elsewhere =
                client.filter(|client| !client.is_local).map(|client| client.address.ip());
            *lowest.entry(elsewhere).or_insert(rank)
        });
        let timeouts = clients().flatten().map(|client| client.timeout);
        Ok(Roster {
            job: u64::from_le_bytes(
                random::bytes().map_err(|error| cannot_listen(self.address, error))?,
            ),
            addresses: clients()
                .map(|client| client.map_or(own, |client| client.address))
                .collect(),
            hosts: hosts.collect(),
            timeout: timeouts.fold(self.config.settings.timeout, Duration::min),
        })
    }

    fn accepts(&self, identity: &LaunchIdentity) -> bool {
        self.identity.as_ref().map_or(identity.launch_id == 0, |own| own == identity)
    }

    fn admit(&mut self, link: Link, control: Control) -> CommResult<()> {
        let (rank, world_size, address, timeout) = match control {
            Control::Join { identity, rank, world_size, address, timeout }
                if self.accepts(&identity) =>
            {
                (rank, world_size, address, timeout)
            }
            _ => {
                let job = self.identity.as_ref().and_then(|identity| identity.job.as_ref());
                let which = job.map_or(String::new(), |job| format!(", with {job}"));
                self.acceptor.refuse(link, format!("this port belongs to another job{which}"));
                return Ok(());
            }
        };
        let ranks = self.config.world_size;
        let error = if world_size != ranks {
            let [expected, found] = [ranks, world_size].map(|n| format!("a world size of {n}"));
            CommError::Mismatch { rank: self.config.rank, expected, peer: rank, found }
        } else if rank >= ranks {
            CommError::InvalidConfig(format!("a process claims rank {rank} in a job of {ranks}"))
        } else if rank == self.config.rank || self.clients.contains_key(&rank) {
            CommError::InvalidConfig(format!("two processes claim rank {rank}"))
        } else {
            let same_host =
                |Ends { own, peer }| own.ip() == peer.ip() || address::is_loopback(peer.ip());
            let is_local = link.ends().is_ok_and(same_host);
            self.clients.insert(rank, Client { link, address, timeout, is_local });
            return Ok(());
        };
        link.close_with(&Control::Abort(error.clone()));
        Err(error)
    }

    /// Sends every client a last message. If one cannot take it, the liveness links notice that
    /// later.
    fn send_to_all(&mut self, last: &Control) {
        let clock = Clock::start(self.config.settings.timeout);
        self.clients.values_mut().for_each(|client| client.link.say(last));
        loop {
            self.clients.retain(|_, client| {
                client.link.flush().is_ok() && !client.link.session.is_flushed()
            });
            if self.clients.is_empty() || clock.left().is_zero() {
                return;
            }
            self.reactor.sleep(TICK.min(clock.step()));
        }
    }

    /// Tells the clients that are in the backlog, or between two attempts, that the job has failed.
    /// They would otherwise try until their timeout, and never learn why.
    fn refuse_latecomers(&mut self, abort: &Control) {
        let clock = Clock::start(LINGER);
        let mut last_seen = Duration::ZERO;
        while clock.now() - last_seen < LONGEST_PAUSE + 2 * TICK && !clock.left().is_zero() {
            if self.acceptor.has_pending() {
                last_seen = clock.now();
            }
            let Ok(arrivals) = self.acceptor.arrivals() else { return };
            for (link, control) in arrivals {
                if matches!(control, Control::Join { identity, .. } if self.accepts(&identity)) {
                    link.close_with(abort);
                }
            }
            self.reactor.sleep(TICK);
        }
    }
}

impl Client {
    fn poll(&mut self, rank: usize, server: &RankConfig) -> CommResult<()> {
        match self.link.read_control().and_then(|heard| self.link.flush().map(|()| heard)) {
            Ok(None) => Ok(()),
            Ok(Some(Control::Abort(error))) => Err(error),
            Err(Fault::Io(error)) if is_tampering(&error) => {
                Err(tampered(rank, self.address, server.rank))
            }
            Ok(Some(_)) | Err(_) => Err(gone_early(rank, self.address)),
        }
    }
}
