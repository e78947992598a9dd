//! The encrypted stream.
//!
//! A record is two Noise transport messages: its length as a `u16`, and then so many bytes. Were
//! the length not sealed too, a changed one would leave the reader waiting for bytes that never
//! come. Each message takes the next nonce, so one that is replayed, dropped or moved does not
//! open.

use std::{
    error::Error,
    fmt,
    io::{self, IoSlice, Read},
};

use snow::TransportState;

use super::{buffer::Buffer, suite::TAG};

const SEALED_LENGTH: usize = size_of::<u16>() + TAG;
/// The most bytes in a record: what Noise allows, rounded down to whole cache lines.
const RECORD: usize = (u16::MAX as usize - TAG) / 64 * 64;
/// One write seals about so many bytes, which are still in the cache when the socket takes them.
const BATCH: usize = 4 * RECORD;
/// A shorter slice is gathered with its neighbours, which costs less than a record of its own.
const LONG_SLICE: usize = 8 << 10;
/// How much is read ahead for a short message, and for a long one. This way a link that carries
/// only short ones, as liveness links do, keeps a small buffer.
const SHORT_READ: usize = 4 << 10;
const LONG_READ: usize = 256 << 10;

pub(super) struct Records {
    noise: TransportState,
    /// Short slices that wait to be sealed together.
    gathered: Buffer,
    received: Buffer,
    /// The length of the next record, once that has been opened.
    next_length: Option<usize>,
    /// The rest of a record that did not fit the reader's target.
    opened: Buffer,
}

impl Records {
    pub(super) fn new(noise: TransportState) -> Self {
        let [gathered, received, opened] = Default::default();
        Self { noise, gathered, received, next_length: None, opened }
    }

    /// Seals the start of `slices`, and returns how many of their bytes that is.
    pub(super) fn seal(&mut self, slices: &[IoSlice], unsent: &mut Buffer) -> io::Result<usize> {
        let mut taken = 0;
        for piece in slices.iter().flat_map(|slice| slice.chunks(RECORD)) {
            if taken >= BATCH {
                break;
            }
            if piece.len() >= LONG_SLICE || self.gathered.len() + piece.len() > RECORD {
                self.seal_gathered(unsent)?;
            }
            if piece.len() >= LONG_SLICE {
                seal_record(&mut self.noise, piece, unsent)?;
            } else {
                self.gathered.extend(piece);
            }
            taken += piece.len();
        }
        self.seal_gathered(unsent)?;
        Ok(taken)
    }

    fn seal_gathered(&mut self, unsent: &mut Buffer) -> io::Result<()> {
        if !self.gathered.is_empty() {
            seal_record(&mut self.noise, &self.gathered, unsent)?;
            self.gathered.consume(self.gathered.len());
        }
        Ok(())
    }

    /// Reads authentic bytes into `target`. It would block only if it holds no whole record. After
    /// [tampering](is_tampering), every later call fails too.
    pub(super) fn open(&mut self, socket: &mut impl Read, target: &mut [u8]) -> io::Result<usize> {
        while self.opened.is_empty() {
            let size = self.next_length.map_or(SEALED_LENGTH, |length| length + TAG);
            let Some(message) = self.received.get(..size) else {
                let ahead = if size <= SHORT_READ { SHORT_READ } else { LONG_READ };
                if self.received.append(ahead - self.received.len(), |room| socket.read(room))? == 0
                {
                    return Ok(0);
                }
                continue;
            };
            let (noise, mut delivered) = (&mut self.noise, 0);
            self.next_length = match self.next_length {
                None => {
                    let mut length = [0; size_of::<u16>()];
                    open_message(noise, message, &mut length)?;
                    Some(u16::from_le_bytes(length).into())
                }
                Some(length) if target.len() >= length => {
                    delivered = open_message(noise, message, target)?;
                    None
                }
                Some(length) => {
                    self.opened.append(length, |room| open_message(noise, message, room))?;
                    None
                }
            };
            self.received.consume(size);
            if delivered > 0 {
                return Ok(delivered);
            }
        }
        let bytes = (&self.opened[..]).read(target)?;
        self.opened.consume(bytes);
        Ok(bytes)
    }
}

fn seal_record(noise: &mut TransportState, bytes: &[u8], unsent: &mut Buffer) -> io::Result<()> {
    for message in [&(bytes.len() as u16).to_le_bytes(), bytes] {
        (unsent.append(message.len() + TAG, |room| noise.write_message(message, room)))
            .map_err(|error| io::Error::other(error.to_string()))?;
    }
    Ok(())
}

fn open_message(noise: &mut TransportState, sealed: &[u8], into: &mut [u8]) -> io::Result<usize> {
    (noise.read_message(sealed, into))
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, Tampering))
}

/// Whether the error is that of a record which did not open.
pub(crate) fn is_tampering(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|source| source.is::<Tampering>())
}

#[derive(Debug)]
struct Tampering;

impl fmt::Display for Tampering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes were changed, replayed or reordered on their way")
    }
}

impl Error for Tampering {}
