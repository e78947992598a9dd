//! The protocol with one peer, over a stream of bytes in each direction.
//!
//! A small message is sent eagerly, as long as a window of credit lasts. For any other, only the
//! header is sent, as an offer, and the payload follows in chunks when the receiver fetches it. So
//! the receiver never has to stop reading, a message that it has no room for holds up no other, and
//! a reply waits behind one chunk at most.

mod cursor;
mod inbound;
mod outbound;
mod reader;
mod shortcut;
mod writer;

use std::io::{self, Read, Write};

use inbound::Inbound;
use outbound::Outbound;
use reader::{Filling, Reader};
use serde::Serialize;
use writer::Writer;

use super::{Header, Kind, control};
use crate::{CommError, CommResult, Landing, Limits, transfer::Transfer};

/// The largest payload that is sent without being asked for.
const EAGER: usize = 256 << 10;
/// A payload up to this size is copied behind its header, which is quicker than keeping track of
/// it.
const INLINE: usize = 1 << 10;
/// Bytes that a sender may have sent unasked, before the receiver has found room for them.
const WINDOW: usize = 2 << 20;
/// The most bytes of a fetched payload in one frame.
const CHUNK: usize = 1 << 20;
/// Bytes in the largest control message from a peer that is not yet trusted.
const GREETING: usize = 4 << 10;

/// The share of the window that a payload takes. The header counts, so empty ones are bounded too.
fn window_cost(bytes: usize) -> usize {
    bytes.saturating_add(64)
}

/// Why a [`Session`] cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The stream broke or was closed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The peer sent bytes that make no sense.
    #[error("{0}")]
    Protocol(String),
    /// The stream is sound, but the job must end, as when a message does not fit its receive.
    #[error(transparent)]
    Job(CommError),
}

impl Fault {
    /// The peer sent `what` out of turn.
    pub fn unexpected(what: &str) -> Self {
        Self::Protocol(format!("the peer sent {what} out of turn"))
    }

    fn garbled(error: CommError) -> Self {
        Self::Protocol(error.to_string())
    }
}

/// One end of a stream: control messages, and once it is [opened](Self::open), transfers.
///
/// It does no I/O but through the non-blocking streams that it is given, whose `WouldBlock` ends a
/// call. After an error, record that before the session is dropped with its transfers.
#[derive(Default)]
pub struct Session {
    reader: Reader,
    writer: Writer,
    body: Option<Body>,
    trusted: bool,
    data: Option<(Inbound, Outbound)>,
}

/// The payload that is being read.
enum Body {
    Control(Filling),
    Eager,
    /// A chunk, of which so many bytes are still to be read.
    Chunk(usize),
}

impl Session {
    /// Lets the peer send control messages of full size. Until then they have 4 KiB at most.
    pub fn trust(&mut self) {
        self.trusted = true;
    }

    /// Lets `rank` and `peer` exchange messages.
    pub fn open(&mut self, rank: usize, peer: usize, limits: &Limits) {
        self.data = Some((Inbound::new(rank, peer, limits), Outbound::new(rank, peer)));
    }

    /// Queues a control message.
    pub fn say(&mut self, message: &impl Serialize) -> CommResult<()> {
        control::encode(message).map(|bytes| self.writer.control(&bytes))
    }

    /// Starts a transfer with the peer of an open session.
    pub fn post(&mut self, transfer: Transfer) -> CommResult<()> {
        let Some((inbound, outbound)) = &mut self.data else {
            return Err(CommError::InvalidConfig("the session is not open".into()));
        };
        match transfer {
            Transfer::Recv(receive) => inbound.receive(receive, &mut self.writer),
            Transfer::Send(send) if inbound.is_closed() => {
                send.done.fail(outbound.stranded());
                Err(outbound.stranded())
            }
            Transfer::Send(send) => outbound.send(send, &mut self.writer),
        }
    }

    /// Notes that the peer has left, once all that it sent has been read. What has arrived can
    /// still be received. It is an error if a transfer waits for more.
    pub fn close(&mut self) -> CommResult<()> {
        let Some((inbound, outbound)) = &mut self.data else { return Ok(()) };
        if outbound.has_offers() || self.writer.holds_a_send() {
            return Err(outbound.stranded());
        }
        self.writer = Writer::default();
        inbound.close()
    }

    /// Whether nothing waits to be written.
    pub fn is_flushed(&self) -> bool {
        self.writer.is_empty()
    }

    /// Whether a transfer is unfinished, or anything waits to be written.
    pub fn is_waiting(&self) -> bool {
        !self.is_flushed() || self.expects_bytes()
    }

    fn expects_bytes(&self) -> bool {
        self.data.as_ref().is_some_and(|(i, o)| i.is_waiting() || o.has_offers())
    }

    /// Writes what is queued. After `WouldBlock`, the next write starts with the same bytes.
    ///
    /// In a vectored write, all the slices but the first are spans of one payload. The session
    /// holds their memory until the stream has counted them as written, or the session is dropped.
    pub fn write(&mut self, stream: &mut impl Write) -> Result<(), Fault> {
        Ok(self.writer.flush(stream)?)
    }

    /// Reads as long as a transfer waits for the peer, and no further, so that the next message is
    /// still in the stream when its receive is posted, and lands with no copy. Otherwise as
    /// [`read`](Self::read).
    pub fn read_needed(&mut self, stream: &mut impl Read) -> Result<Option<Vec<u8>>, Fault> {
        self.read_while(stream, Self::expects_bytes)
    }

    /// Reads all that there is, or up to a control message, whose bytes it returns.
    pub fn read(&mut self, stream: &mut impl Read) -> Result<Option<Vec<u8>>, Fault> {
        self.read_while(stream, |_| true)
    }

    fn read_while(
        &mut self,
        stream: &mut impl Read,
        wanted: impl Fn(&Self) -> bool,
    ) -> Result<Option<Vec<u8>>, Fault> {
        while wanted(self) {
            let whole = match (&mut self.body, &mut self.data) {
                (Some(Body::Control(filling)), _) => self.reader.fill_all(stream, filling)?,
                (Some(Body::Eager), Some((inbound, _))) => {
                    inbound.eager(&mut self.reader, stream)?
                }
                (Some(Body::Chunk(left)), Some((inbound, _))) => {
                    inbound.chunk(&mut self.reader, stream, left)?
                }
                _ => {
                    let limit = self.data.as_ref().map_or(0, |(inbound, _)| inbound.limit());
                    let Some(header) = self.reader.header(stream, limit)? else { break };
                    self.body = self.begin(header)?;
                    continue;
                }
            };
            if !whole {
                break;
            }
            if let Some(Body::Control(filling)) = self.body.take() {
                return filling.landing.filled().into_vec().map(Some).map_err(Fault::garbled);
            }
        }
        Ok(None)
    }

    fn begin(&mut self, header: Header) -> Result<Option<Body>, Fault> {
        let (bytes, tag) = (header.descriptor.bytes(), header.descriptor.tag());
        match (header.kind, &mut self.data) {
            (Kind::Control, _) if bytes > GREETING && !self.trusted => Err(Fault::Protocol(
                format!("a greeting claims {bytes} bytes; the limit is {GREETING}"),
            )),
            (Kind::Control, _) => {
                let landing = Landing::allocate(header.descriptor).map_err(Fault::garbled)?;
                Ok(Some(Body::Control(Filling::new(landing))))
            }
            (_, None) => Err(Fault::unexpected("data")),
            (Kind::Chunk, _) => Ok(Some(Body::Chunk(bytes))),
            (Kind::Fetch, Some((_, outbound))) => {
                outbound.fetch(tag, &mut self.writer).map(|()| None)
            }
            (Kind::Credit, Some((_, outbound))) => {
                outbound.credit(tag);
                Ok(None)
            }
            (kind, Some((inbound, _))) => {
                inbound.arrive(header, &mut self.writer)?;
                Ok((kind == Kind::Eager).then_some(Body::Eager))
            }
        }
    }
}

/// The outcome of a read or write, or `None` if it would block.
fn unless_blocked(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed")),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some),
    }
}
