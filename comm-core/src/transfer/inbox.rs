use std::collections::BTreeMap;

use super::{Completion, Incoming, Mailbox, Outgoing, Transfer};
use crate::{CommError, CommResult, Limits, Message};

/// A message that waits for its receive.
#[derive(Debug)]
struct Record {
    message: Message,
    /// This is taken when the send completes, which for a buffered message is before its receive.
    done: Option<Completion>,
}

/// The receiving side of one rank, for senders in the same address space. A message is handed over
/// as it is, and is copied only if it is borrowed or its receive brings memory of its own.
///
/// On an error the transport must abort, and then [`clear`](Self::clear) every inbox.
#[derive(Debug)]
pub struct Inbox {
    rank: usize,
    limits: Limits,
    senders: BTreeMap<usize, Mailbox<Record>>,
    open: bool,
}

impl Inbox {
    /// An empty inbox for `rank`.
    pub fn new(rank: usize, limits: &Limits) -> Self {
        Self { rank, limits: *limits, senders: BTreeMap::new(), open: true }
    }

    /// Takes a send to this rank, or one of its receives, that rank `poster` has posted.
    pub fn post(&mut self, poster: usize, transfer: Transfer) -> CommResult<()> {
        match transfer {
            Transfer::Send(send) => self.send(poster, send),
            Transfer::Recv(receive) => {
                let mailbox = self.mailbox(receive.peer());
                if let Some((record, receive)) = mailbox.receive(receive) {
                    deliver(record, receive)?;
                }
                admit(mailbox)
            }
        }
    }

    fn send(&mut self, from: usize, send: Outgoing) -> CommResult<()> {
        if !self.open {
            let error = CommError::left_before_receiving(self.rank, from);
            send.done.fail(error.clone());
            return Err(error);
        }
        let to_buffer = send.buffered.then(|| send.message.descriptor().bytes());
        let (record, mailbox) =
            (Record { message: send.message, done: Some(send.done) }, self.mailbox(from));
        match mailbox.claim(send.stream) {
            Some(receive) => deliver(record, receive)?,
            None => mailbox.keep(send.stream, to_buffer, record),
        }
        admit(mailbox)
    }

    /// Notes that `peer`, which may be this rank, has left the job.
    pub fn left(&mut self, peer: usize) -> CommResult<()> {
        if peer != self.rank {
            let mailbox = self.mailbox(peer);
            mailbox.close();
            return mailbox.check();
        }
        self.open = false;
        for (&from, mailbox) in self.senders.iter().filter(|(from, _)| **from != peer) {
            if mailbox.unreceived().any(|record| record.done.is_some()) {
                return Err(CommError::left_before_receiving(peer, from));
            }
        }
        self.clear();
        Ok(())
    }

    /// Drops every message and receive.
    pub fn clear(&mut self) {
        self.senders.clear();
    }

    fn mailbox(&mut self, from: usize) -> &mut Mailbox<Record> {
        self.senders.entry(from).or_insert_with(|| Mailbox::new(&self.limits))
    }
}

fn deliver(Record { message, done }: Record, receive: Incoming) -> CommResult<()> {
    let delivered = receive.deliver(message);
    match (done, &delivered) {
        (Some(done), Ok(())) => done.sent(),
        (Some(done), Err(error)) => done.fail(error.clone()),
        (None, _) => {}
    }
    delivered
}

fn admit(mailbox: &mut Mailbox<Record>) -> CommResult<()> {
    while let Some(Record { message, done }) = mailbox.admit() {
        message.own()?;
        done.take().into_iter().for_each(Completion::sent);
    }
    mailbox.check()
}
