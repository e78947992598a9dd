//! The thread that serves all of a rank's links.

mod channel;
mod inbound;
mod liveness;
mod outbound;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use channel::{Channel, Role};
use comm_core::{CommError, CommResult, Limits, transport::Transfer};
use crossbeam_channel::{Receiver, Sender};
use inbound::Inbound;
use liveness::Phase;

use crate::{
    address::cannot_listen,
    door::{Door, refuse},
    link::{Fault, Frame, Link},
    protocol::{Control, Roster},
    reactor::Reactor,
    rendezvous::{Formed, Seat},
};

pub(crate) enum Command {
    Post(Vec<Transfer>),
    Abort(CommError),
    Leave,
}

type Key = (usize, Role);

pub(crate) struct Engine {
    seat: Seat,
    roster: Roster,
    limits: Limits,
    reactor: Reactor,
    door: Door,
    channels: BTreeMap<Key, Channel>,
    inbound: Inbound,
    departed: BTreeSet<usize>,
    phase: Phase,
    /// When the caller let go of the transport.
    leaving_since: Option<Instant>,
    commands: Receiver<Command>,
    failure: Arc<OnceLock<CommError>>,
    /// Told when the first liveness links are open, and dropped on a failure before that.
    linked: Option<Sender<()>>,
}

impl Engine {
    pub(crate) fn new(
        Formed { seat, roster, reactor, door }: Formed,
        limits: Limits,
        commands: Receiver<Command>,
        failure: Arc<OnceLock<CommError>>,
        linked: Sender<()>,
    ) -> Self {
        Self {
            seat,
            roster,
            limits,
            reactor,
            door,
            channels: BTreeMap::new(),
            inbound: Inbound::new(seat.rank, &limits),
            departed: BTreeSet::new(),
            phase: Phase::Running,
            leaving_since: None,
            commands,
            failure,
            linked: Some(linked),
        }
    }

    pub(crate) fn run(mut self) {
        self.watch_neighbours();
        loop {
            let start = Instant::now();
            self.turn();
            if self.has_left() {
                return;
            }
            let busy = self.channels.values_mut().filter_map(Channel::live).any(|l| l.is_busy());
            if let Err(error) = self.reactor.wait(if busy { Duration::ZERO } else { self.tick() }) {
                return self.fail(cannot_listen(self.roster.addresses[self.seat.rank], error));
            }
            self.excuse_own_pause(start.elapsed());
        }
    }

    fn turn(&mut self) {
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::Post(batch) => batch.into_iter().for_each(|transfer| self.post(transfer)),
                Command::Abort(error) => self.fail(error),
                Command::Leave => self.leave(),
            }
        }
        for (link, control) in self.door.arrivals(&mut self.reactor) {
            self.greet(link, control);
        }
        let keys: Vec<Key> = self.channels.keys().copied().collect();
        for &key in &keys {
            self.read(key).unwrap_or_else(|error| self.fail(error));
        }
        for (peer, reply) in self.inbound.replies.drain(..) {
            self.channels.entry((peer, Role::Receiving)).and_modify(|channel| channel.say(&reply));
        }
        for &key in &keys {
            self.write(key);
            self.examine(key).unwrap_or_else(|error| self.fail(error));
        }
        self.advance_phase();
    }

    fn post(&mut self, transfer: Transfer) {
        if !matches!(self.phase, Phase::Running) {
            return;
        }
        match transfer {
            Transfer::Recv(receive) => {
                self.inbound.receive(receive).unwrap_or_else(|error| self.fail(error));
            }
            Transfer::Send(send) if self.departed.contains(&send.peer) => {
                self.fail(self.left_before_receiving(send.peer));
            }
            Transfer::Send(send) => {
                self.channel((send.peer, Role::Sending)).outbound.backlog.push(send)
            }
        }
    }

    /// The channel of a role that this rank dials, which is dialled on first use.
    fn channel(&mut self, (peer, role): Key) -> &mut Channel {
        self.channels.entry((peer, role)).or_insert_with(|| {
            let (job, rank, data) = (self.roster.job, self.seat.rank, role == Role::Sending);
            let hello = Control::Hello { job, rank, data };
            Channel::dial(self.roster.addresses[peer], &hello, &mut self.reactor)
        })
    }

    fn greet(&mut self, link: Link, control: Control) {
        let key = match control {
            Control::Hello { job, rank, data } if job == self.roster.job => {
                (rank, if data { Role::Receiving } else { Role::Watched })
            }
            Control::Join { rank, .. } => {
                return refuse(
                    link,
                    format!("the job has formed, and has no place for rank {rank}"),
                );
            }
            _ => return refuse(link, "this port belongs to another job".into()),
        };
        let known = key.0 < self.seat.world_size && !self.departed.contains(&key.0);
        if !known || self.channels.contains_key(&key) {
            return refuse(link, format!("no link from rank {} is expected", key.0));
        }
        let mut channel = Channel::accept(link);
        self.brief(key.1, &mut channel);
        self.channels.insert(key, channel);
    }

    fn read(&mut self, key: Key) -> CommResult<()> {
        let limit = self.limits.message;
        while let Some(link) = self.channels.get_mut(&key).and_then(Channel::live) {
            let outcome = match (link.read(limit), key.1) {
                (Ok(None), _) => break,
                (Ok(Some(Frame::Control(control))), _) => self.obey(key, control)?,
                (Ok(Some(Frame::Header(header))), Role::Receiving) => {
                    self.inbound.header(key.0, header)?.into_iter().for_each(|l| link.land(l));
                    Ok(())
                }
                (Ok(Some(Frame::Payload(message))), _) => {
                    Ok(self.inbound.payload(key.0, message)?)
                }
                (Ok(Some(Frame::Header(_))), _) => Err(Fault::unexpected("data")),
                (Err(fault), _) => Err(fault),
            };
            outcome.unwrap_or_else(|fault| self.mark_broken(key, fault));
        }
        Ok(())
    }

    /// Acts on a control message. The outer error ends the job, the inner one only the link.
    fn obey(&mut self, key: Key, control: Control) -> CommResult<Result<(), Fault>> {
        let Some(Channel { link: Some(link), open, outbound, .. }) = self.channels.get_mut(&key)
        else {
            return Ok(Ok(()));
        };
        match (control, key.1) {
            (Control::Heartbeat, _) => {}
            (Control::Welcome, _) => *open = true,
            (Control::Refused(reason), _) => {
                return Ok(Err(io::Error::new(io::ErrorKind::ConnectionRefused, reason).into()));
            }
            (Control::Left(ranks), _) => ranks.into_iter().try_for_each(|r| self.depart(r))?,
            (Control::Abort(error), _) => {
                self.fail(error);
                self.channels.remove(&key);
            }
            (Control::Fetch(number), Role::Sending) => return Ok(outbound.fetch(number, link)),
            (Control::Credit(bytes), Role::Sending) => outbound.credit(bytes),
            (Control::End, Role::Receiving) => drop(self.channels.remove(&key)),
            _ => return Ok(Err(Fault::unexpected("a control message"))),
        }
        Ok(Ok(()))
    }

    fn write(&mut self, key: Key) {
        let pace = self.heartbeat();
        let Some(channel) = self.channels.get_mut(&key) else { return };
        channel.speak(pace);
        // A connection that refuses a write also ends the reading, which first gets the peer's last
        // words. So it is read before it is judged.
        if let Some(Err(fault)) = channel.live().map(Link::flush) {
            if channel.open {
                self.read(key).unwrap_or_else(|error| self.fail(error));
            }
            self.mark_broken(key, fault);
        }
    }

    fn mark_broken(&mut self, key: Key, fault: Fault) {
        if let Some(channel) = self.channels.get_mut(&key) {
            channel.broken.get_or_insert_with(|| (Instant::now(), fault.into_io()));
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // After a clean exit nobody asks. After a panic, this is why the transfers are dropped.
        let reason = "its network thread stopped".into();
        self.failure.get_or_init(|| CommError::Aborted { peer: self.seat.rank, reason });
    }
}
