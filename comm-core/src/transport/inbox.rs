use super::{Completion, Incoming, Mailbox, Outgoing};
use crate::{CommError, CommResult, Limits, Message};

/// The receiving side of one rank, for senders in the same address space. A message is handed over
/// as it is, and is copied only if its receive brings memory of its own.
///
/// On an error the transport must abort, and then [`clear`](Self::clear) every inbox.
#[derive(Debug)]
pub struct Inbox {
    rank: usize,
    /// Each message with its send, until that is complete.
    mailbox: Mailbox<(Message, Option<Completion>)>,
    open: bool,
}

impl Inbox {
    /// An empty inbox for `rank`.
    pub fn new(rank: usize, limits: &Limits) -> Self {
        Self { rank, mailbox: Mailbox::new(rank, limits), open: true }
    }

    /// Takes a send from rank `from`.
    pub fn send(&mut self, from: usize, send: Outgoing) -> CommResult<()> {
        if !self.open {
            let error = self.left_before_receiving(from);
            send.done.fail(error.clone());
            return Err(error);
        }
        let to_buffer = send.buffered.then(|| send.message.descriptor().bytes());
        let record = (send.message, Some(send.done));
        let paired = self.mailbox.arrive(from, send.stream, to_buffer, record);
        self.advance(from, paired)
    }

    /// Takes one of this rank's receives.
    pub fn receive(&mut self, receive: Incoming) -> CommResult<()> {
        let from = receive.peer();
        let paired = self.mailbox.receive(receive);
        self.advance(from, paired)
    }

    /// Notes that `peer`, which may be this rank, has left the job.
    pub fn left(&mut self, peer: usize) -> CommResult<()> {
        if peer != self.rank {
            self.mailbox.close(peer);
            return self.advance(peer, None);
        }
        self.open = false;
        let waits = |(from, (_, done)): &(usize, &(Message, Option<Completion>))| {
            *from != self.rank && done.is_some()
        };
        let waiting = self.mailbox.unreceived().find(waits).map(|(from, _)| from);
        if let Some(from) = waiting {
            return Err(self.left_before_receiving(from));
        }
        self.clear();
        Ok(())
    }

    /// Drops every message and receive.
    pub fn clear(&mut self) {
        self.mailbox.clear();
    }

    fn advance(
        &mut self,
        from: usize,
        paired: Option<((Message, Option<Completion>), Incoming)>,
    ) -> CommResult<()> {
        if let Some(((message, done), receive)) = paired {
            let delivered = receive.deliver(message);
            match (done, &delivered) {
                (Some(done), Ok(())) => done.sent(),
                (Some(done), Err(error)) => done.fail(error.clone()),
                (None, _) => {}
            }
            delivered?;
        }
        while let Some((_, done)) = self.mailbox.admit(from) {
            done.take().into_iter().for_each(Completion::sent);
        }
        self.mailbox.stranded(from).map_or(Ok(()), Err)
    }

    fn left_before_receiving(&self, from: usize) -> CommError {
        let detail = format!("left before it received a message from rank {from}");
        CommError::Disconnected { peer: self.rank, detail }
    }
}
