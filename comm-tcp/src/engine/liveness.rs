//! Who is still in the job: heartbeats, departures and aborts.
//!
//! Each rank keeps a liveness link to the ranks 1, 2, 4, ... places after it, or, where such a rank
//! has left, to the next that is still present. A rank passes any news on over all its liveness
//! links, so news reaches everyone in a logarithmic number of hops, whichever ranks have left.

use std::{io::ErrorKind, time::Duration};

use comm_core::{Cause, CommError, CommResult};

use super::{
    Links,
    channel::{Breakage, Channel, ChannelKey, Role},
};
use crate::{address::cannot_reach, protocol::Control};

/// A rank that fails or leaves closes its links, which its peers may see before the news of why. So
/// a broken link waits this long for that news before its peer is blamed.
const GRACE: Duration = Duration::from_millis(250);
/// How long a failed rank stays to pass the error on.
const LINGER: Duration = Duration::from_secs(1);

pub(super) enum Phase {
    Running,
    /// The rank is leaving, and waits for the receivers to confirm that they have its data.
    Flushing,
    /// The rank has sent this `Left` or `Abort` on every link, and waits for the peers to close
    /// them.
    Ended(Control),
}

/// How many places apart the ends of the liveness links are, while no rank has left.
pub(super) fn distances(ranks: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(1), |d| Some(d * 2)).take_while(move |&d| d < ranks)
}

impl Links {
    pub(super) fn heartbeat(&self) -> Duration {
        (self.roster.timeout / 4).clamp(Duration::from_millis(2), Duration::from_secs(1))
    }

    /// The longest sleep between turns.
    pub(super) fn tick(&self) -> Duration {
        let deciding = self.channels.values().any(|channel| channel.broken.is_some());
        (self.heartbeat() / 2).min(if deciding { GRACE / 8 } else { Duration::MAX })
    }

    pub(super) fn watch_neighbours(&mut self) {
        let (rank, ranks) = (self.rank, self.roster.addresses.len());
        for distance in distances(ranks) {
            let mut onwards = (distance..ranks).map(|places| (rank + places) % ranks);
            let Some(peer) = onwards.find(|peer| !self.departed.contains(peer)) else { return };
            let key = ChannelKey { peer, role: Role::Watching };
            if !self.channels.contains_key(&key) {
                let news = Control::Left(self.departed.iter().copied().collect());
                self.channel(key).say(&news);
            }
        }
    }

    /// Tells a peer that has just dialled what it has missed.
    pub(super) fn catch_up(&self, role: Role, channel: &mut Channel) {
        if role.is_liveness() {
            channel.say(&Control::Left(self.departed.iter().copied().collect()));
        }
        if let Phase::Ended(last_message) = &self.phase {
            channel.say(last_message);
        }
    }

    /// Returns the job's error if this link has been broken or silent for too long.
    pub(super) fn check_health(
        &mut self,
        key @ ChannelKey { peer, role }: ChannelKey,
    ) -> CommResult<()> {
        let (now, allowed) = (self.clock.now(), self.timeout.saturating_sub(self.tick()));
        let Some(channel) = self.channels.get_mut(&key) else { return Ok(()) };
        let silence = channel.silence(now);
        if silence < allowed && channel.broken.is_none() {
            return Ok(());
        }
        if !matches!(self.phase, Phase::Running) {
            self.channels.remove(&key);
            return Ok(());
        }

        let (rank, address, open) = (self.rank, self.roster.addresses[peer], channel.open);
        if channel.broken.is_none() {
            let seconds = silence.as_secs_f64();
            let detail =
                format!("rank {peer} ({address}) stopped answering rank {rank} {seconds:.1} s ago");
            // The link is marked as broken so that this rank does not wait for a silent peer to
            // confirm the abort.
            channel.broken = Some(Breakage { since: now, error: ErrorKind::TimedOut.into() });
            return Err(CommError::Timeout { peer, detail });
        }
        // A peer that fails or leaves says so on its liveness links before it closes them. So if
        // one of those breaks, there is no news to wait for.
        let certain = open && role.is_liveness();
        let due = |broken: &mut Breakage| certain || now - broken.since >= GRACE;
        let Some(Breakage { error, .. }) = channel.broken.take_if(due) else { return Ok(()) };

        let was_sending = channel.link.as_ref().is_some_and(|link| !link.session.is_flushed());
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        let hung_up = matches!(
            error.kind(),
            BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof
        );
        Err(match role {
            // Every rank listens from before the job forms until it is gone, so a peer that cannot
            // be dialled has left.
            Role::Watching if !open && hung_up => return self.depart(peer),
            _ if !open => cannot_reach(peer, address, error),
            _ if hung_up => {
                let detail =
                    format!("({address}) died: its link to rank {rank} closed unannounced");
                CommError::Disconnected { peer, detail }
            }
            _ if was_sending => CommError::SendFailed { peer, source: Cause::new(error) },
            _ => CommError::RecvFailed { peer, source: Cause::new(error) },
        })
    }

    /// Takes the news that `peer` has left, and passes it on.
    pub(super) fn depart(&mut self, peer: usize) -> CommResult<()> {
        if peer >= self.roster.addresses.len() || peer == self.rank || !self.departed.insert(peer) {
            return Ok(());
        }
        let closed = self.close_data_link(peer);
        self.channels.retain(|key, _| key.peer != peer);
        for (_, channel) in self.channels.iter_mut().filter(|(key, _)| key.role.is_liveness()) {
            channel.say(&Control::Left(vec![peer]));
        }
        if matches!(self.phase, Phase::Running) {
            self.watch_neighbours();
        }
        closed
    }

    pub(crate) fn leave(&mut self) {
        self.leaving_since = Some(self.clock.now());
        if matches!(self.phase, Phase::Running) {
            self.phase = Phase::Flushing;
            self.pending.clear();
            let data = self.channels.iter_mut().filter(|(key, c)| key.role == Role::Data && c.open);
            data.for_each(|(_, channel)| channel.say(&Control::End));
        }
    }

    pub(super) fn end(&mut self, last_message: Control) {
        let data = self.channels.extract_if(.., |key, _| key.role == Role::Data);
        self.idle.extend(data.filter_map(|(_, channel)| Some(channel.link?.into_stream())));
        self.channels.values_mut().for_each(|channel| channel.say(&last_message));
        self.pending.clear();
        self.busy.clear();
        self.closed_sessions.clear();
        self.inbox.clear();
        self.linked = None;
        self.phase = Phase::Ended(last_message);
    }

    pub(super) fn advance_phase(&mut self) {
        let of = |role| self.channels.iter().filter(move |(key, _)| key.role == role);
        if self.linked.is_some() && of(Role::Watching).all(|(_, channel)| channel.open) {
            self.linked.take().map(|linked| linked.send(()));
        }
        if matches!(self.phase, Phase::Flushing)
            && of(Role::Data).all(|(_, channel)| channel.link.is_none())
        {
            self.end(Control::Left(vec![self.rank]));
        }
    }

    /// Whether the thread may end: the peers have hung up, or have had long enough to.
    pub(super) fn has_left(&self) -> bool {
        let (is_done, longest) = match self.phase {
            // A watcher whose first dial found nobody would take the failure for a departure.
            Phase::Ended(Control::Abort(_)) => {
                (self.yet_to_dial.is_subset(&self.departed), LINGER.min(self.timeout))
            }
            Phase::Ended(_) => (true, self.timeout),
            Phase::Running | Phase::Flushing => (false, self.timeout),
        };
        let hung_up = is_done && self.channels.is_empty();
        self.leaving_since.is_some_and(|since| hung_up || self.clock.now() - since >= longest)
    }
}
