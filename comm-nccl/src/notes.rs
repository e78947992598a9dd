//! The notes that the two ends of a device transfer exchange over the side channel before NCCL is
//! called. NCCL checks no sizes or types, so the ends compare them here.

use comm_core::{CommError, CommResult, Descriptor, transport::Stream};
use serde::{Deserialize, Serialize};

/// The stream on which receivers send their notes. A sender's note goes on `stream` itself, so that
/// it keeps its place among the host messages.
pub(crate) fn replies(stream: Stream) -> Stream {
    Stream(!stream.0)
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Note {
    /// The type, shape and tag, as text.
    description: String,
    /// How many device messages went this way before. NCCL pairs them in that order, whatever their
    /// groups.
    number: u64,
}

impl Note {
    pub(crate) fn new(descriptor: &Descriptor, number: u64) -> Self {
        Self { description: descriptor.to_string(), number }
    }

    /// Checks the note of the `receiver`, which is `rank`, against that of the `sender`, which is
    /// `peer`. Both ends do this alike, so both get the same error.
    pub(crate) fn compare(
        rank: usize,
        receiver: &Self,
        peer: usize,
        sender: &Self,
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
