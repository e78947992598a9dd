//! The session with one peer, over a queue in each direction.

use std::{
    io::{self, IoSlice, Read, Write},
    task::Poll,
};

use comm_core::wire::{Fault, Header, Session};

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
        self.turn(segment, |session, turn| {
            let control = match reading {
                Reading::Nothing => None,
                Reading::Needed => session.read_needed(turn)?,
                Reading::All => session.read(turn)?,
            };
            if control.is_some() {
                return Err(Fault::unexpected("a control message"));
            }
            turn.limit = turn.moved + TURN;
            session.write(turn).map(|()| turn.moved > 0)
        })
    }

    pub(super) fn send_now(
        &mut self,
        segment: &Segment,
        header: &Header,
        payload: &[u8],
    ) -> Result<bool, Fault> {
        let Queues { own, peer, writer, .. } = &mut self.queues;
        // Twice the size, for padding and for a record that is cut at the end of the circle.
        let roomy = segment
            .queue(*own, *peer)
            .is_some_and(|cells| writer.has_room(&cells, 2 * Session::SHORTCUT));
        if !roomy || segment.has_left(*peer) {
            return Ok(false);
        }
        self.turn(segment, |session, turn| session.send_now(turn, header, payload))
    }

    pub(super) fn recv_now(
        &mut self,
        segment: &Segment,
        header: &Header,
        buffer: &mut [u8],
    ) -> Result<Poll<bool>, Fault> {
        self.turn(segment, |session, turn| {
            let taken = session.recv_now(turn, header, buffer)?;
            session.write(turn).map(|()| taken)
        })
    }

    /// Lets `work` use the queues, and wakes the peer if it did.
    fn turn<T>(
        &mut self,
        segment: &Segment,
        work: impl FnOnce(&mut Session, &mut Turn) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut turn = Turn { segment, queues: &mut self.queues, moved: 0, limit: TURN };
        let outcome = work(&mut self.session, &mut turn)?;
        if turn.moved > 0 {
            segment.bell(turn.queues.peer).ring();
        }
        Ok(outcome)
    }

    /// If the peer has left, reads the rest of what it sent and closes the session.
    pub(super) fn notice_departure(&mut self, segment: &Segment) -> Result<(), Fault> {
        if !self.closed && segment.has_left(self.queues.peer) {
            self.closed = true;
            self.turn(segment, |session, turn| {
                turn.limit = usize::MAX;
                session.read(turn)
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
