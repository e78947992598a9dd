//! One connection, as frames in and frames out. Nothing here blocks.

mod cursor;
mod reader;
mod writer;

use std::{
    io::{self, Read, Write},
    net::SocketAddr,
    sync::Arc,
    time::Instant,
};

use comm_core::{CommError, Landing, Message, transport::Completion, wire::Header};
use mio::net::TcpStream;
pub(crate) use reader::Frame;
use reader::Reader;
use writer::Writer;

use crate::{
    protocol::Control,
    reactor::{Reactor, Readiness},
};

/// Bytes that a link moves each way in one turn, so that none keeps the others waiting.
const TURN: usize = 4 << 20;

/// Why a link is of no more use.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The connection broke or was closed.
    Io(io::Error),
    /// The peer sent something that makes no sense.
    Protocol(CommError),
}

impl Fault {
    pub(crate) fn unexpected(what: &str) -> Self {
        Self::Protocol(CommError::Serialization(format!("the peer sent {what} out of turn")))
    }

    pub(crate) fn into_io(self) -> io::Error {
        match self {
            Self::Io(error) => error,
            Self::Protocol(error) => io::Error::new(io::ErrorKind::InvalidData, error),
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<CommError> for Fault {
    fn from(error: CommError) -> Self {
        Self::Protocol(error)
    }
}

pub(crate) struct Link {
    socket: TcpStream,
    ready: Arc<Readiness>,
    reader: Reader,
    writer: Writer,
    read_this_turn: usize,
    pub(crate) last_heard: Instant,
    pub(crate) last_spoke: Instant,
}

impl Link {
    pub(crate) fn new(mut socket: TcpStream, reactor: &mut Reactor) -> io::Result<Self> {
        let ready = reactor.watch(&mut socket)?;
        // This fails only on a connection that is already broken, which the first read reports.
        socket.set_nodelay(true).ok();
        let (reader, writer, now) = (Reader::new(), Writer::default(), Instant::now());
        Ok(Self {
            socket,
            ready,
            reader,
            writer,
            read_this_turn: 0,
            last_heard: now,
            last_spoke: now,
        })
    }

    pub(crate) fn remote(&self) -> Option<SocketAddr> {
        self.socket.peer_addr().ok()
    }

    /// Queues a control message.
    pub(crate) fn say(&mut self, control: &Control) {
        self.writer.push_control(control);
    }

    /// Queues a frame. Its send completes when the last byte is with the operating system.
    pub(crate) fn queue(&mut self, header: &Header, payload: Option<(Message, Completion)>) {
        self.writer.push(header, payload);
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.writer.is_empty()
    }

    pub(crate) fn holds_a_send(&self) -> bool {
        self.writer.holds_a_send()
    }

    /// Whether there is work that no event will announce.
    pub(crate) fn is_busy(&self) -> bool {
        self.ready.read.is_set() || (self.ready.write.is_set() && !self.is_flushed())
    }

    /// Writes as much as the socket and the turn allow.
    pub(crate) fn flush(&mut self) -> Result<(), Fault> {
        let mut written = 0;
        while written < TURN && !self.is_flushed() {
            let slices = self.writer.slices()?;
            let write = || self.socket.write_vectored(&slices);
            let Some(bytes) = self.ready.write.attempt(write)? else { break };
            self.writer.advance(bytes);
            self.last_spoke = Instant::now();
            written += bytes;
        }
        Ok(())
    }

    /// The next frame, or `None` at the end of the turn. Messages past `limit` bytes are refused.
    pub(crate) fn read(&mut self, limit: u64) -> Result<Option<Frame>, Fault> {
        let frame = self.reader.next(limit, |buffer| {
            if self.read_this_turn >= TURN {
                return Ok(None);
            }
            let read = self.ready.read.attempt(|| self.socket.read(buffer))?;
            match read {
                Some(0) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed")),
                Some(bytes) => {
                    self.read_this_turn += bytes;
                    self.last_heard = Instant::now();
                }
                None => {}
            }
            Ok(read)
        })?;
        if frame.is_none() {
            self.read_this_turn = 0;
        }
        Ok(frame)
    }

    /// The next frame, which must be a control message.
    pub(crate) fn hear(&mut self) -> Result<Option<Control>, Fault> {
        match self.read(0)? {
            Some(Frame::Control(control)) => Ok(Some(control)),
            Some(_) => Err(Fault::unexpected("data")),
            None => Ok(None),
        }
    }

    /// Reads the payload of the header that was just returned into `landing`.
    pub(crate) fn land(&mut self, landing: Landing) {
        self.reader.land(landing);
    }
}
