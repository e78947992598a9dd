//! The wire format of backends that carry a stream of bytes.
//!
//! A frame is a fixed header, then one `u64` for each axis of the shape, then the payload as it
//! lies in memory. All of it is little-endian.
//!
//! | Offset | Size | Field |
//! | --- | --- | --- |
//! | 0 | 4 | magic number, `COMM` |
//! | 4 | 2 | [`VERSION`] |
//! | 6 | 1 | [`Kind`] |
//! | 7 | 1 | [`ElementType`] |
//! | 8 | 8 | stream |
//! | 16 | 8 | tag |
//! | 24 | 8 | bytes in the payload, which must be what the shape gives |
//! | 32 | 8 | number of axes, at most [`Descriptor::MAX_AXES`] |
//!
//! The first six bytes keep their meaning in every version.

pub mod control;
mod session;

pub use session::{Fault, Session};

use crate::{CommError, CommResult, Descriptor, ElementType, descriptor::Shape, transfer::Stream};

#[cfg(target_endian = "big")]
compile_error!("payloads travel as they lie in memory, which must be little-endian");

/// The version of the wire format. Peers with different versions refuse each other.
pub const VERSION: u16 = 2;

const MAGIC: &[u8; 4] = b"COMM";
const FIXED: usize = 40;

/// What a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum Kind {
    /// A [control] message.
    Control = 0,
    /// A message with its payload.
    Eager = 1,
    /// A message without its payload, to be fetched when there is room for it.
    Offer = 2,
    /// A message without its payload, to be fetched when its receive is posted.
    UnbufferedOffer = 3,
    /// The next bytes of the oldest payload that was fetched and is not yet whole.
    Chunk = 4,
    /// Asks for the payload of the message whose number, counted from 0, is the tag.
    Fetch = 5,
    /// Gives as many bytes as the tag says back to the peer's window for eager messages.
    Credit = 6,
}

impl Kind {
    /// Every kind, in the order of the codes.
    const ALL: [Self; 7] = {
        use Kind::*;
        [Control, Eager, Offer, UnbufferedOffer, Chunk, Fetch, Credit]
    };
}

/// All of a frame that precedes its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// What the frame is for.
    pub kind: Kind,
    /// The stream of the message.
    pub stream: Stream,
    /// The tag, element type and shape of the message.
    pub descriptor: Descriptor,
}

impl Header {
    /// A header with these fields.
    pub fn new(kind: Kind, stream: Stream, descriptor: Descriptor) -> Self {
        Self { kind, stream, descriptor }
    }

    /// The header's bytes.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        Self::append(self.kind, self.stream, &self.descriptor, &mut bytes);
        bytes
    }

    #[inline]
    fn fixed(kind: Kind, stream: Stream, descriptor: &Descriptor) -> [[u8; 8]; FIXED / 8] {
        let ([m0, m1, m2, m3], [v0, v1]) = (*MAGIC, VERSION.to_le_bytes());
        [
            [m0, m1, m2, m3, v0, v1, kind as u8, descriptor.element() as u8],
            stream.0.to_le_bytes(),
            descriptor.tag().to_le_bytes(),
            (descriptor.bytes() as u64).to_le_bytes(),
            (descriptor.shape().len() as u64).to_le_bytes(),
        ]
    }

    fn append(kind: Kind, stream: Stream, descriptor: &Descriptor, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(Self::fixed(kind, stream, descriptor).as_flattened());
        for &axis in descriptor.shape() {
            bytes.extend_from_slice(&(axis as u64).to_le_bytes());
        }
    }

    /// What follows this very header, if `bytes` start with it.
    fn strip<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let fixed = Self::fixed(self.kind, self.stream, &self.descriptor);
        let axis = |rest: &'a [u8], &axis: &usize| rest.strip_prefix(&(axis as u64).to_le_bytes());
        self.descriptor.shape().iter().try_fold(bytes.strip_prefix(fixed.as_flattened())?, axis)
    }

    /// The header at the start of `bytes` and its length, or `None` if more bytes are needed.
    ///
    /// A message of more than `limit` bytes is refused, as is a control message past its own limit.
    pub fn decode(bytes: &[u8], limit: u64) -> CommResult<Option<(Self, usize)>> {
        let refuse = |text: String| CommError::Serialization(text);
        if MAGIC.iter().zip(bytes).any(|(expected, found)| expected != found) {
            return Err(refuse("the peer does not speak this protocol: no magic number".into()));
        }
        let Some(&[low, high]) = bytes.get(4..6) else { return Ok(None) };
        let version = u16::from_le_bytes([low, high]);
        if version != VERSION {
            return Err(refuse(format!(
                "the peer uses wire version {version} and this build uses {VERSION}: run the same \
                 release on every rank"
            )));
        }
        let (words, _) = bytes.as_chunks::<8>();
        let [[.., kind, element], stream, tag, size, axes, shape @ ..] = words else {
            return Ok(None);
        };
        let [stream, tag, size, axes] = [stream, tag, size, axes].map(|w| u64::from_le_bytes(*w));

        let kind = *(Kind::ALL.get(usize::from(*kind)))
            .ok_or_else(|| refuse(format!("a header has the unknown kind {kind}")))?;
        let element = *(ElementType::ALL.get(usize::from(*element)))
            .ok_or_else(|| refuse(format!("a header has the unknown element type {element}")))?;
        let limit = if kind == Kind::Control { control::LIMIT as u64 } else { limit };
        if size > limit {
            return Err(refuse(format!("a header claims {size} bytes; the limit is {limit}")));
        }
        if axes > Descriptor::MAX_AXES as u64 {
            let limit = Descriptor::MAX_AXES;
            return Err(refuse(format!("a header claims {axes} axes; the limit is {limit}")));
        }
        let Some(shape) = shape.get(..axes as usize) else { return Ok(None) };
        let axis = |word: &[u8; 8]| usize::try_from(u64::from_le_bytes(*word));
        let shape: Shape = (shape.iter().map(axis).collect::<Result<_, _>>())
            .map_err(|_| refuse("a header's shape does not fit this machine".into()))?;
        let length = FIXED + 8 * shape.len();
        let descriptor = Descriptor::with_shape(element, shape)?.tagged(tag);
        if descriptor.bytes() as u64 != size {
            let real = descriptor.bytes();
            return Err(refuse(format!(
                "a header claims {size} bytes for {descriptor}, not {real}"
            )));
        }
        Ok(Some((Self { kind, stream: Stream(stream), descriptor }, length)))
    }
}
