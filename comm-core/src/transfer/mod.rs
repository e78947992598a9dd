//! Posted sends and receives, the matching of one with the other, and their completion.

mod completion;
mod inbox;
mod mailbox;

pub(crate) use completion::{BatchStatus, Pending, Slot};
pub use completion::{Completion, defer_wakes};
pub use inbox::Inbox;
pub(crate) use mailbox::Mailbox;

use crate::{CommError, CommResult, Descriptor, Landing, Message};

/// Names one first-in, first-out sequence of messages between each pair of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

impl Transfer {
    /// The rank at the other end.
    pub fn peer(&self) -> usize {
        match self {
            Self::Send(send) => send.peer,
            Self::Recv(receive) => receive.peer,
        }
    }

    /// The error for this transfer of `rank`, when its peer has left.
    pub fn stranded(&self, rank: usize) -> CommError {
        match self {
            Self::Send(send) => CommError::left_before_receiving(send.peer, rank),
            Self::Recv(receive) => CommError::left_before_sending(receive.peer, rank),
        }
    }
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
    /// Whether it is a step of a collective, whose payload has most likely just been written.
    pub collective: bool,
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
    /// Whether the transport has taken the landing, to fill it.
    pub(crate) in_place: bool,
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

    /// The receiver's memory, if it gave any and that has not been taken.
    pub fn landing(&self) -> Option<&Landing> {
        self.landing.as_ref()
    }

    /// Checks that the message on offer is the one that the receiver expects.
    pub fn check(&self, offered: &Descriptor) -> CommResult<()> {
        let expected = match &self.landing {
            Some(landing) if landing.descriptor() != offered => landing.descriptor().to_string(),
            None if self.tag != offered.tag() => format!("a message with tag {}", self.tag),
            _ => return Ok(()),
        };
        let (rank, peer) = (self.rank, self.peer);
        let side = |tag, text| match tag {
            Descriptor::DEVICE_NOTE => "a message in device memory".into(),
            _ => text,
        };
        let (expected, found) =
            (side(self.tag, expected), side(offered.tag(), offered.to_string()));
        Err(CommError::Mismatch { rank, expected, peer, found })
    }

    /// Takes the receiver's memory, if it gave any, to fill it in place. [`check`](Self::check)
    /// first, and [`deliver`](Self::deliver) the filled landing after.
    pub fn take_landing(&mut self) -> Option<Landing> {
        self.in_place |= self.landing.is_some();
        self.landing.take()
    }

    /// Completes the receive with its own landing, once that is checked and filled.
    pub(crate) fn landed(self, landing: Landing) {
        self.done.received(landing.filled());
    }

    /// Completes the receive: checks `message`, and copies it to the landing if that is still here.
    /// On an error, the transport must abort.
    pub fn deliver(self, mut message: Message) -> CommResult<()> {
        let mut receive = self.checked(message.descriptor())?;
        let landed = match receive.landing.take() {
            Some(landing) => landing.fill_from(&message),
            None if receive.in_place => Ok(message),
            None => message.own().map(|()| message),
        };
        match landed {
            Ok(message) => receive.done.received(message),
            Err(error) => return Err(receive.fail(error)),
        }
        Ok(())
    }

    /// [`check`](Self::check), which also tells the request if it fails.
    pub(crate) fn checked(self, offered: &Descriptor) -> CommResult<Self> {
        match self.check(offered) {
            Ok(()) => Ok(self),
            Err(error) => Err(self.fail(error)),
        }
    }

    pub(crate) fn fail(self, error: CommError) -> CommError {
        self.done.fail(error.clone());
        error
    }
}
