use super::Completion;
use crate::{CommError, CommResult, Descriptor, Landing, Message};

/// Names one first-in, first-out sequence of messages between each pair of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(pub u64);

impl Stream {
    /// A stream that every rank derives alike. The mixing is part of the wire format.
    pub(crate) fn child(self, number: u64) -> Self {
        let mix = |x: u64| {
            let x = (x ^ (x >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            x ^ (x >> 29)
        };
        Self(mix(mix(self.0).wrapping_add(number).wrapping_add(1)))
    }
}

/// One entry of a posted batch.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Transfer {
    Send(Outgoing),
    Recv(Incoming),
}

/// A posted send.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outgoing {
    /// The destination.
    pub peer: usize,
    /// The stream that it keeps its order in.
    pub stream: Stream,
    /// What to send.
    pub message: Message,
    /// Whether it must complete without its receive, while the receiver has room.
    pub buffered: bool,
    /// To call when the message will arrive with no more help from the sender.
    pub done: Completion,
}

/// A posted receive.
#[derive(Debug)]
pub struct Incoming {
    pub(crate) rank: usize,
    pub(crate) peer: usize,
    pub(crate) stream: Stream,
    pub(crate) tag: u64,
    pub(crate) landing: Option<Landing>,
    pub(crate) done: Completion,
}

impl Incoming {
    /// The sender.
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// The stream whose next message it takes.
    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// Checks that the message on offer is the one that the receiver expects.
    pub fn check(&self, offered: &Descriptor) -> CommResult<()> {
        let expected = match &self.landing {
            Some(landing) if landing.descriptor() != offered => landing.descriptor().to_string(),
            None if self.tag != offered.tag() => format!("a message with tag {}", self.tag),
            _ => return Ok(()),
        };
        let (rank, peer) = (self.rank, self.peer);
        Err(CommError::Mismatch { rank, expected, peer, found: offered.to_string() })
    }

    /// Takes the receiver's memory, if it gave any, to fill it in place. [`check`](Self::check)
    /// first, and [`deliver`](Self::deliver) the filled landing after.
    pub fn take_landing(&mut self) -> Option<Landing> {
        self.landing.take()
    }

    /// Completes the receive: checks `message`, and copies it to the landing if that is still here.
    /// On an error, the transport must abort.
    pub fn deliver(mut self, message: Message) -> CommResult<()> {
        let checked = self.check(message.descriptor());
        let landed = checked.and_then(|()| match self.landing.take() {
            Some(landing) => landing.fill_from(&message),
            None => Ok(message),
        });
        match landed {
            Ok(message) => {
                self.done.received(message);
                Ok(())
            }
            Err(error) => {
                self.done.fail(error.clone());
                Err(error)
            }
        }
    }
}
