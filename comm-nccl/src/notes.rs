//! What the two ends of a device transfer tell each other over the side channel, before NCCL is called.

use std::ops::Range;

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
    /// The length of each span.
    lengths: Vec<usize>,
}

impl Note {
    pub(crate) fn new(descriptor: &Descriptor, spans: &[Range<usize>], number: u64) -> Self {
        Self {
            description: descriptor.to_string(),
            number,
            lengths: spans.iter().map(Range::len).collect(),
        }
    }

    /// Checks the note of the `receiver` against that of the `sender`, which both ends do alike.
    pub(crate) fn compare(
        [(rank, receiver), (peer, sender)]: [(usize, &Self); 2],
    ) -> CommResult<()> {
        let total =
            |note: &Self| note.lengths.iter().try_fold(0usize, |sum, &n| sum.checked_add(n));
        let [expected, found] =
            if receiver.description != sender.description || total(receiver) != total(sender) {
                [receiver, sender].map(|note| note.description.clone())
            } else if receiver.number != sender.number {
                [receiver, sender]
                    .map(|note| format!("device message {} of all their groups", note.number))
            } else {
                return Ok(());
            };
        Err(CommError::Mismatch { rank, expected, peer, found })
    }

    /// Cuts `spans` wherever this note's spans end, so that both ends get pieces of the same lengths.
    pub(crate) fn cut(&self, spans: &[Range<usize>]) -> Vec<Range<usize>> {
        let (mut lengths, mut left) = (self.lengths.iter().copied().filter(|&n| n > 0), 0);
        let mut pieces = Vec::new();
        for mut span in spans.iter().cloned() {
            while !span.is_empty() {
                if left == 0 {
                    left = lengths.next().unwrap_or(usize::MAX);
                }
                let length = left.min(span.len());
                pieces.push(span.start..span.start + length);
                (span.start, left) = (span.start + length, left - length);
            }
        }
        pieces
    }
}
