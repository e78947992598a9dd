//! All of a rank's links.

mod channel;
mod data;
mod liveness;
mod progress;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, OnceLock, mpsc::Sender},
    time::Duration,
};

use channel::{Breakage, Channel, ChannelKey, Role};
use comm_core::{
    CommError, Limits,
    transport::{Engine, Inbox, Transfer},
    wire::{Fault, Session},
};
use liveness::{Phase, distances};
use mio::net::TcpStream;
pub(crate) use progress::Announcements;

use crate::{
    acceptor::Acceptor,
    clock::Clock,
    fork::NotInherited,
    link::{Link, tampered},
    protocol::{Control, Roster},
    rendezvous::RankConfig,
    secure::is_tampering,
};

type ReadControl = fn(&mut Link) -> Result<Option<Control>, Fault>;

pub(crate) struct Links {
    rank: usize,
    timeout: Duration,
    roster: Roster,
    limits: Limits,
    acceptor: Acceptor,
    channels: BTreeMap<ChannelKey, Channel>,

    /// Transfers with peers to which no link is open yet.
    pending: BTreeMap<usize, Vec<Transfer>>,
    /// The peers whose open links have unfinished transfers.
    busy: BTreeSet<usize>,
    /// The sessions with peers that are leaving or have left. What those had sent can still be
    /// received.
    closed_sessions: BTreeMap<usize, Session>,
    /// For messages to this rank itself.
    inbox: Inbox,

    /// The ranks that watch this one from the start, until they have dialled or failed.
    yet_to_dial: BTreeSet<usize>,
    departed: BTreeSet<usize>,
    pub(crate) progress: Announcements,
    phase: Phase,
    clock: Clock,
    /// When the caller let go of the transport.
    leaving_since: Option<Duration>,
    /// After a failure, links for data stay open and idle, so that no peer blames this rank.
    idle: Vec<NotInherited<TcpStream>>,
    failure: Arc<OnceLock<CommError>>,
    /// This is signalled when the first liveness links are open, or dropped if the job fails before
    /// that.
    linked: Option<Sender<()>>,
}

impl Engine for Links {
    fn post(&mut self, batch: Vec<Transfer>) {
        for transfer in batch {
            self.start(transfer).unwrap_or_else(|error| self.fail(error));
        }
        self.prune_busy();
    }

    fn is_waiting(&self) -> bool {
        !self.busy.is_empty() || !self.pending.is_empty()
    }

    fn advance(&mut self) -> bool {
        let (mut moved, mut from) = (false, 0);
        while let Some(&peer) = self.busy.range(from..).next() {
            let key = ChannelKey::data(peer);
            self.live(key).into_iter().for_each(|link| link.presume_ready());
            self.read(key, Link::read_control_needed);
            self.write(key);
            moved |= self.live(key).is_some_and(Link::has_moved);
            from = peer + 1;
        }
        self.prune_busy();
        moved
    }

    fn turn(&mut self) -> Option<Duration> {
        match self.acceptor.arrivals() {
            Ok(arrivals) => arrivals.into_iter().for_each(|(link, first)| self.admit(link, first)),
            Err(error) => self.fail(error),
        }
        let keys: Vec<ChannelKey> = self.channels.keys().copied().collect();
        keys.iter().for_each(|&key| self.read(key, Link::read_control));
        let pace = self.heartbeat();
        for &key in &keys {
            self.channels.entry(key).and_modify(|channel| channel.queue_heartbeat(pace));
            self.write(key);
            self.check_health(key).unwrap_or_else(|error| self.fail(error));
        }
        self.advance_phase();
        self.prune_busy();
        let busy = self.channels.values_mut().filter_map(Channel::live).any(|link| link.is_busy());
        (!self.has_left()).then(|| if busy { Duration::ZERO } else { self.tick() })
    }

    fn fail(&mut self, error: CommError) {
        if !matches!(self.phase, Phase::Ended(_)) {
            let error = self.failure.get_or_init(|| error).clone();
            tracing::debug!(rank = self.rank, %error, "the job failed");
            self.end(Control::Abort(error));
        }
    }
}

impl Links {
    pub(crate) fn new(
        config: &RankConfig,
        roster: Roster,
        acceptor: Acceptor,
        limits: Limits,
        failure: Arc<OnceLock<CommError>>,
        linked: Sender<()>,
    ) -> Self {
        let ranks = roster.addresses.len();
        let mut links = Self {
            rank: config.rank,
            timeout: config.settings.timeout,
            roster,
            limits,
            acceptor,
            channels: BTreeMap::new(),
            pending: BTreeMap::new(),
            busy: BTreeSet::new(),
            closed_sessions: BTreeMap::new(),
            inbox: Inbox::new(config.rank, &limits),
            yet_to_dial: distances(ranks).map(|d| (config.rank + ranks - d) % ranks).collect(),
            departed: BTreeSet::new(),
            progress: Announcements::default(),
            phase: Phase::Running,
            clock: Clock::start(config.settings.timeout),
            leaving_since: None,
            idle: Vec::new(),
            failure,
            linked: Some(linked),
        };
        links.watch_neighbours();
        links
    }

    fn live(&mut self, key: ChannelKey) -> Option<&mut Link> {
        self.channels.get_mut(&key)?.live()
    }

    /// The channel for this key, which is dialled on first use. The role must not be `Watched`.
    fn channel(&mut self, key @ ChannelKey { peer, role }: ChannelKey) -> &mut Channel {
        self.channels.entry(key).or_insert_with(|| {
            let link = self.acceptor.dial(self.roster.addresses[peer]);
            let mut channel = Channel::new(link, self.clock.now());
            let (job, rank, data) = (self.roster.job, self.rank, role == Role::Data);
            channel.say(&Control::Hello { job, rank, data });
            channel
        })
    }

    fn admit(&mut self, mut link: Link, control: Control) {
        let key @ ChannelKey { peer, role } = match control {
            Control::Hello { job, rank, data } if job == self.roster.job => {
                ChannelKey { peer: rank, role: if data { Role::Data } else { Role::Watched } }
            }
            Control::Join { rank, .. } => {
                let reason = format!("the job has formed, and has no place for rank {rank}");
                return self.acceptor.refuse(link, reason);
            }
            _ => return self.acceptor.refuse(link, "this port belongs to another job".into()),
        };
        if self.departed.contains(&peer) {
            // The peer dialled just before it left, and the news of that has overtaken its `Hello`.
            return;
        }
        let is_open = self.channels.get(&key).map(|own| own.open);
        let outranks = is_open.is_some_and(|open| open || self.rank < peer);
        if role == Role::Data && (outranks || self.closed_sessions.contains_key(&peer)) {
            return link.close_with(&Control::Crossed);
        }
        if peer >= self.roster.addresses.len() || peer == self.rank || is_open == Some(true) {
            return self.acceptor.refuse(link, format!("no link from rank {peer} is expected"));
        }
        if role.is_liveness() {
            self.yet_to_dial.remove(&peer);
        }
        link.say(&Control::Welcome);
        let mut channel = Channel::new(Ok(link), self.clock.now());
        self.catch_up(role, &mut channel);
        self.channels.insert(key, channel);
        self.open(key);
    }

    fn read(&mut self, key: ChannelKey, read_control: ReadControl) {
        while let Some(link) = self.live(key) {
            let Some(heard) = read_control(link).transpose() else { return };
            let outcome = heard.and_then(|control| self.handle_control(key, control));
            outcome.unwrap_or_else(|fault| self.handle_fault(key, fault));
        }
    }

    fn handle_control(
        &mut self,
        key @ ChannelKey { peer, role }: ChannelKey,
        control: Control,
    ) -> Result<(), Fault> {
        let open = self.channels.get(&key).is_some_and(|channel| channel.open);
        match (control, role, open) {
            (Control::Heartbeat, ..) => {}
            (Control::Welcome, _, false) => self.open(key),
            (Control::Crossed, Role::Data, false) => {
                self.channels.entry(key).and_modify(|channel| channel.link = None);
            }
            (Control::Refused(reason), ..) => {
                return Err(io::Error::new(io::ErrorKind::ConnectionRefused, reason).into());
            }
            (Control::Tampered, _, false) => {
                let own = self.roster.addresses[self.rank];
                self.fail(tampered(self.rank, own, peer));
                self.channels.remove(&key);
            }
            (Control::Left(ranks), ..) => {
                ranks.into_iter().try_for_each(|rank| self.depart(rank)).map_err(Fault::Job)?;
            }
            (Control::Progress { rank, number, age }, ..) => {
                self.spread_progress(rank, number, age)
            }
            (Control::Abort(error), ..) => {
                self.yet_to_dial.remove(&peer);
                self.fail(error);
                self.channels.remove(&key);
            }
            (Control::End, Role::Data, true) => self.close_data_link(peer).map_err(Fault::Job)?,
            _ => return Err(Fault::unexpected("a control message")),
        }
        Ok(())
    }

    fn write(&mut self, key: ChannelKey) {
        // A write fails once the peer has closed the connection, but the peer may have said why
        // before it did. So what is left is read before the fault is handled.
        if let Some(Err(fault)) = self.live(key).map(Link::flush) {
            if self.channels.get(&key).is_some_and(|channel| channel.open) {
                self.live(key).into_iter().for_each(|link| link.presume_ready());
                self.read(key, Link::read_control);
            }
            self.handle_fault(key, fault);
        }
    }

    /// Ends the job or marks the link as broken, as the fault demands.
    fn handle_fault(&mut self, key @ ChannelKey { peer, .. }: ChannelKey, fault: Fault) {
        let error = match fault {
            Fault::Job(error) => return self.fail(error),
            Fault::Io(error) if is_tampering(&error) => {
                self.fail(tampered(peer, self.roster.addresses[peer], self.rank));
                // The other direction still works, so the abort is sent. Otherwise the peer would
                // take the closed link for a death.
                self.live(key).map(Link::flush);
                error
            }
            Fault::Io(error) => error,
            Fault::Protocol(text) => io::Error::new(io::ErrorKind::InvalidData, text),
        };
        if let Some(channel) = self.channels.get_mut(&key) {
            channel.broken.get_or_insert_with(|| Breakage { since: self.clock.now(), error });
        }
    }
}
