//! What the two ends of a device transfer tell each other over the side channel, before NCCL is called.

use comm_core::{CommError, CommResult, Descriptor, transport::Stream};
use serde::{Deserialize, Serialize};

/// The stream for the receivers' notes. Those of senders keep their place among host messages.
pub(crate) fn replies(stream: Stream) -> Stream {
    Stream(!stream.0)
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Note {
    /// The type, shape and tag, in words.
    description: String,
    /// How many device messages went this way before. NCCL pairs them in that order, whatever their
    /// groups.
    number: u64,
}

impl Note {
    pub(crate) fn new(descriptor: &Descriptor, number: u64) -> Self {
        Self { description: descriptor.to_string(), number }
    }

    /// Checks the note of the `receiver` against that of the `sender`, which both ends do alike.
    pub(crate) fn compare(
        [(rank, receiver), (peer, sender)]: [(usize, &Self); 2],
    ) -> CommResult<()> {
        let [expected, found] = if receiver.description != sender.description {
            [receiver, sender].map(|note| note.description.clone())
        } else if receiver.number != sender.number {
            [receiver, sender]
                .map(|note| format!("device message {} of all their groups", note.number))
        } else {
            return Ok(());
        };
        Err(CommError::Mismatch { rank, expected, peer, found })
    }
}
