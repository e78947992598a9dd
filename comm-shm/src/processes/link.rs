//! The session with one peer, over a queue in each direction.

use std::io::{self, IoSlice, Read, Write};

use comm_core::wire::{Fault, Session};

use super::{
    queue::{Bell, Reader, Writer},
    segment::Segment,
};

/// Bytes that move one way before the other way has its turn.
const TURN: usize = 128 << 10;

/// How much of what has come to read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reading {
    Nothing,
    Needed,
    All,
}

pub(super) struct Link {
    pub(super) session: Session,
    queues: Queues,
    closed: bool,
}

struct Queues {
    /// The two ranks' places in the segment.
    own: usize,
    peer: usize,
    reader: Reader,
    writer: Writer,
}

impl Link {
    pub(super) fn new(own: usize, peer: usize, session: Session) -> Self {
        let queues = Queues { own, peer, reader: Reader::default(), writer: Writer::default() };
        Self { session, queues, closed: false }
    }

    /// Takes a turn at reading and at writing. Returns whether any byte moved.
    pub(super) fn serve(&mut self, segment: &Segment, reading: Reading) -> Result<bool, Fault> {
        let peer = self.queues.peer;
        let mut turn = Turn { segment, queues: &mut self.queues, moved: 0, limit: TURN };
        let control = match reading {
            Reading::Nothing => None,
            Reading::Needed => self.session.read_needed(&mut turn)?,
            Reading::All => self.session.read(&mut turn)?,
        };
        if control.is_some() {
            return Err(Fault::unexpected("a control message"));
        }
        turn.limit = turn.moved + TURN;
        self.session.write(&mut turn)?;
        if turn.moved > 0 {
            segment.bell(peer).ring();
        }
        Ok(turn.moved > 0)
    }

    /// If the peer has left, reads the rest of what it sent and closes the session.
    pub(super) fn notice_departure(&mut self, segment: &Segment) -> Result<(), Fault> {
        if !self.closed && segment.has_left(self.queues.peer) {
            self.closed = true;
            self.session.read(&mut Turn {
                segment,
                queues: &mut self.queues,
                moved: 0,
                limit: !0,
            })?;
            self.session.close().map_err(Fault::Job)?;
        }
        Ok(())
    }
}

struct Turn<'a> {
    segment: &'a Segment,
    queues: &'a mut Queues,
    moved: usize,
    limit: usize,
}

impl Turn<'_> {
    fn count(&mut self, bytes: usize) -> io::Result<usize> {
        self.moved += bytes;
        if bytes == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(bytes) }
    }
}

impl Read for Turn<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Queues { own, peer, reader, .. } = self.queues;
        let cells = self.segment.queue(*peer, *own).filter(|_| self.moved < self.limit);
        let bytes = cells.map_or(Ok(0), |cells| reader.read(&cells, buffer))?;
        self.count(bytes)
    }
}

impl Write for Turn<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        let Queues { own, peer, writer, .. } = self.queues;
        let Some(cells) = self.segment.queue(*own, *peer) else {
            self.segment.open(*own, *peer)?;
            return self.write_vectored(slices);
        };
        let bytes = if self.moved < self.limit { writer.write(&cells, slices) } else { 0 };
        self.count(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
