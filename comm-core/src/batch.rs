use std::borrow::Cow;

use crate::{Descriptor, Landing, Memory, Message};

/// Sends and receives that are posted together, so that none of them waits for another to start.
#[derive(Debug, Default)]
#[must_use = "nothing moves until the batch is posted"]
pub struct Batch {
    pub(crate) entries: Vec<(usize, Entry)>,
    pub(crate) subject: Option<Cow<'static, str>>,
}

#[derive(Debug)]
pub(crate) enum Entry {
    Send { message: Message, buffered: bool },
    Recv { tag: u64, landing: Option<Landing> },
}

impl Entry {
    /// Where its last span ends.
    pub(crate) fn extent(&self) -> usize {
        let spans = match self {
            Self::Send { message, .. } => message.spans(),
            Self::Recv { landing, .. } => landing.as_ref().map_or(&[][..], Landing::spans),
        };
        spans.last().map_or(0, |span| span.end)
    }

    /// Its descriptor and memory, or `None` for a receive that takes whatever the sender sends.
    pub(crate) fn contents(&self) -> Option<(&Descriptor, &dyn Memory)> {
        match self {
            Self::Send { message, .. } => Some((message.descriptor(), message.memory())),
            Self::Recv { landing, .. } => landing.as_ref().map(|l| (l.descriptor(), l.memory())),
        }
    }
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Says what the batch is for, as in "its keys", should the deadline pass while it is waited
    /// for.
    pub fn about(mut self, subject: impl Into<Cow<'static, str>>) -> Self {
        self.subject = Some(subject.into());
        self
    }

    /// Sends `message` to `peer`.
    pub fn send(self, peer: usize, message: Message) -> Self {
        self.with(peer, Entry::Send { message, buffered: true })
    }

    /// Sends `message` to `peer`, and lets the transport hold it back until its receive is posted.
    /// That spares the receiver a buffer and a copy.
    pub fn send_unbuffered(self, peer: usize, message: Message) -> Self {
        self.with(peer, Entry::Send { message, buffered: false })
    }

    /// Receives the next message from `peer` into new host memory. It must have this `tag`.
    pub fn recv(self, peer: usize, tag: u64) -> Self {
        self.with(peer, Entry::Recv { tag, landing: None })
    }

    /// Receives the next message from `peer` into `landing`. It must have the landing's tag,
    /// element type and shape.
    pub fn recv_into(self, peer: usize, landing: Landing) -> Self {
        self.with(peer, Entry::Recv { tag: landing.descriptor().tag(), landing: Some(landing) })
    }

    fn with(mut self, peer: usize, entry: Entry) -> Self {
        self.entries.push((peer, entry));
        self
    }
}
