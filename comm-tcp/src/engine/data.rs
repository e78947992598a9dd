//! Transfers, and the links that carry them.

use comm_core::{
    CommResult,
    transport::{Engine, Transfer},
};

use super::{
    Links,
    channel::{Channel, ChannelKey},
    liveness::Phase,
};
use crate::protocol::Control;

impl Links {
    /// Hands a transfer to the session with its peer, or keeps it until there is one.
    pub(super) fn start(&mut self, transfer: Transfer) -> CommResult<()> {
        let (peer, key) = (transfer.peer(), ChannelKey::data(transfer.peer()));
        if !matches!(self.phase, Phase::Running) {
            return Ok(());
        }
        if let Some(link) =
            self.channels.get_mut(&key).filter(|c| c.open).and_then(|c| c.link.as_mut())
        {
            link.session.post(transfer)?;
            link.presume_ready();
            self.write(key);
            self.busy.insert(peer);
        } else if peer == self.rank {
            self.inbox.post(peer, transfer)?;
        } else if let Some(session) = self.closed_sessions.get_mut(&peer) {
            session.post(transfer)?;
        } else if self.departed.contains(&peer) {
            self.fail(transfer.stranded(self.rank));
        } else {
            if matches!(transfer, Transfer::Send(_)) {
                self.channel(key);
            }
            self.pending.entry(peer).or_default().push(transfer);
        }
        Ok(())
    }

    /// Starts to use a link that both ends have accepted.
    pub(super) fn open(&mut self, key @ ChannelKey { peer, role }: ChannelKey) {
        let Some(Channel { link: Some(link), open, .. }) = self.channels.get_mut(&key) else {
            return;
        };
        *open = true;
        if role.is_liveness() {
            return;
        }
        link.session.open(self.rank, peer, &self.limits);
        if matches!(self.phase, Phase::Flushing) {
            link.say(&Control::End);
        }
        for transfer in self.pending.remove(&peer).unwrap_or_default() {
            self.start(transfer).unwrap_or_else(|error| self.fail(error));
        }
    }

    /// Closes the link to a peer that will send no more, and keeps what it has sent.
    pub(super) fn close_data_link(&mut self, peer: usize) -> CommResult<()> {
        let channel = self.channels.remove(&ChannelKey::data(peer)).filter(|channel| channel.open);
        if !matches!(self.phase, Phase::Running) {
            return Ok(());
        }
        if let Some(link) = channel.and_then(|channel| channel.link) {
            self.closed_sessions.entry(peer).or_insert(link.session).close()?;
        }
        let stranded = self.pending.get(&peer).and_then(|transfers| transfers.first());
        stranded.map_or(Ok(()), |transfer| Err(transfer.stranded(self.rank)))
    }

    /// Takes the peers whose transfers have all finished out of the `busy` set.
    pub(super) fn prune_busy(&mut self) {
        self.busy.retain(|&peer| {
            let link = self.channels.get_mut(&ChannelKey::data(peer)).and_then(|c| c.live());
            link.is_some_and(|link| link.session.is_waiting())
        });
    }
}
