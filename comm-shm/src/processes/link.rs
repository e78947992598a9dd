//! The session with one peer, over a queue in each direction.

use std::{
    io::{self, IoSlice, Read, Write},
    sync::Arc,
    task::Poll,
    time::Instant,
};

use comm_core::{
    transport::Transfer,
    wire::{Fault, Header, Session},
};

use super::{
    costs::Costs,
    queue::{Bell, Reader, Writer},
    segment::Segment,
    single_copy::{Answer, LEAST_BYTES, Receiver, Sender, Slot},
};

/// Bytes that move one way before the other way has its turn.
const TURN_BYTES: usize = 128 << 10;
/// Past this size a single copy always pays, as it leaves the sender's core free.
const ALWAYS_SINGLE_COPY: usize = 256 << 10;

/// Whether to read all that has arrived, or only what a posted transfer waits for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reading {
    Needed,
    All,
}

pub(super) struct Link {
    pub(super) session: Session,
    queues: Queues,
    closed: bool,
    /// Whether the peer may be left to copy long payloads itself. See [`post`](Self::post).
    offers_payloads: bool,
}

struct Queues {
    segment: Arc<Segment>,
    /// The local ranks of the two ends.
    own: usize,
    peer: usize,
    reader: Reader,
    writer: Writer,
    receiver: Receiver,
    sender: Sender,
    costs: Costs,
}

impl Drop for Link {
    fn drop(&mut self) {
        // This runs before the session lets go of the memory that is on offer.
        let Queues { segment, own, peer, .. } = &self.queues;
        segment.slot(*own, *peer).into_iter().for_each(Slot::withdraw);
    }
}

impl Link {
    pub(super) fn new(segment: Arc<Segment>, own: usize, peer: usize, session: Session) -> Self {
        let (reader, writer, receiver, costs) = Default::default();
        let queues =
            Queues { segment, own, peer, reader, writer, receiver, sender: Sender::new(), costs };
        Self { session, queues, closed: false, offers_payloads: false }
    }

    /// Starts a transfer.
    pub(super) fn post(&mut self, transfer: Transfer) -> Result<(), Fault> {
        self.notice_departure()?;
        let mut is_timed = false;
        if let Transfer::Send(send) = &transfer {
            self.offers_payloads = match send.message.descriptor().bytes() {
                // What has just been written goes through the queue faster than through the kernel.
                _ if send.collective => false,
                bytes if bytes > ALWAYS_SINGLE_COPY => true,
                // A single copy would have the sender wait for a thread of the peer, which may
                // sleep.
                bytes if send.buffered || bytes < LEAST_BYTES => false,
                _ => {
                    is_timed = true;
                    self.queues.costs.choose_single_copy()
                }
            };
        }
        self.session.post(transfer).map_err(Fault::Job)?;
        self.turn(|session, turn| {
            let start = is_timed.then(Instant::now);
            session.write(turn)?;
            if let Some(start) = start.filter(|_| turn.moved >= LEAST_BYTES) {
                turn.queues.costs.queue.record(turn.moved, start.elapsed());
            }
            Ok(())
        })
    }

    /// Takes a turn at reading and at writing. Returns whether any byte moved.
    pub(super) fn serve(&mut self, reading: Reading) -> Result<bool, Fault> {
        self.turn(|session, turn| {
            // The first pass leaves out single copies, so that the peer gets what it waits for
            // before this rank starts on a long copy.
            for may_copy in [false, true] {
                (turn.may_copy, turn.limit) = (may_copy, turn.moved + TURN_BYTES);
                let control = match reading {
                    Reading::Needed => session.read_needed(turn)?,
                    Reading::All => session.read(turn)?,
                };
                if control.is_some() {
                    return Err(Fault::unexpected("a control message"));
                }
                turn.limit = turn.moved + TURN_BYTES;
                session.write(turn)?;
                if !turn.saw_an_offer {
                    break;
                }
            }
            Ok(turn.moved > 0)
        })
    }

    pub(super) fn send_now(&mut self, header: &Header, payload: &[u8]) -> Result<bool, Fault> {
        let Queues { segment, own, peer, writer, .. } = &mut self.queues;
        // Twice the size is needed, for padding and for a record that is cut at the end of the ring
        // buffer.
        let has_room = segment
            .queue(*own, *peer)
            .is_some_and(|memory| writer.has_room(&memory, 2 * Session::SHORTCUT));
        if !has_room || segment.has_left(*peer) {
            return Ok(false);
        }
        self.turn(|session, turn| session.send_now(turn, header, payload))
    }

    pub(super) fn recv_now(
        &mut self,
        header: &Header,
        buffer: &mut [u8],
    ) -> Result<Poll<bool>, Fault> {
        self.turn(|session, turn| {
            let taken = session.recv_now(turn, header, buffer)?;
            session.write(turn).map(|()| taken)
        })
    }

    /// Lets `work` use the queues, and wakes the peer if it did.
    fn turn<T>(
        &mut self,
        work: impl FnOnce(&mut Session, &mut QueueStream) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut turn = QueueStream {
            queues: &mut self.queues,
            offers_payloads: self.offers_payloads,
            may_copy: false,
            saw_an_offer: false,
            moved: 0,
            limit: TURN_BYTES,
        };
        let outcome = work(&mut self.session, &mut turn)?;
        if turn.moved > 0 {
            turn.queues.ring();
        }
        Ok(outcome)
    }

    /// If the peer has left, reads the rest of what it sent and closes the session.
    pub(super) fn notice_departure(&mut self) -> Result<(), Fault> {
        if !self.closed && self.queues.segment.has_left(self.queues.peer) {
            self.closed = true;
            self.turn(|session, turn| {
                // This writes nothing, but takes the answer to an offer that the peer has copied.
                turn.limit = 0;
                session.write(turn)?;
                (turn.may_copy, turn.limit) = (true, usize::MAX);
                session.read(turn)
            })?;
            self.session.close().map_err(Fault::Job)?;
        }
        Ok(())
    }
}

impl Queues {
    fn ring(&self) {
        self.segment.bell(self.peer).ring();
    }
}

/// The two queues as the stream of bytes that a session reads and writes, for the length of one
/// turn.
struct QueueStream<'a> {
    queues: &'a mut Queues,
    offers_payloads: bool,
    /// Whether a read may copy the payload that the peer offers, or only notes that it saw an
    /// offer.
    may_copy: bool,
    saw_an_offer: bool,
    /// The bytes that have gone through the queues or come by a single copy. A change to a slot
    /// counts as one byte, so that it too wakes the peer.
    moved: usize,
    limit: usize,
}

impl QueueStream<'_> {
    fn count(&mut self, bytes: usize) -> io::Result<usize> {
        self.moved += bytes;
        if bytes == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(bytes) }
    }
}

impl Read for QueueStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Queues { segment, own, peer, reader, receiver, .. } = self.queues;
        let Some(memory) = segment.queue(*peer, *own).filter(|_| self.moved < self.limit) else {
            return Err(io::ErrorKind::WouldBlock.into());
        };
        let mut bytes = reader.read(&memory, buffer)?;
        if bytes == 0
            && let Some(slot) = segment.slot(*peer, *own).filter(|slot| slot.is_offered())
        {
            // The last bytes before the offer may have come since the first look.
            bytes = reader.read(&memory, buffer)?;
            if bytes == 0 {
                bytes = receiver.read_header(slot, buffer);
            }
            self.saw_an_offer = true;
            if bytes == 0 && self.may_copy {
                bytes = receiver.read_payload(slot, segment.presence(*peer), buffer);
                self.moved += 1;
            }
        }
        drop(memory);
        self.count(bytes)
    }
}

impl Write for QueueStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    /// The first slice is the session's own, and the others are a payload that stays where it is
    /// until it counts as written, as [`Session::write`] promises.
    fn write_vectored(&mut self, mut slices: &[IoSlice]) -> io::Result<usize> {
        let Queues { segment, own, peer, writer, sender, costs, .. } = self.queues;
        let (Some(memory), Some(slot)) = (segment.queue(*own, *peer), segment.slot(*own, *peer))
        else {
            segment.open(*own, *peer)?;
            return self.write_vectored(slices);
        };
        if let Some(Answer { bytes: bytes @ 1.., time }) = sender.answer(slot) {
            // Longer payloads do not fit the caches and cost more for each byte, so their times
            // would distort the comparison with the queue.
            if bytes <= ALWAYS_SINGLE_COPY + Session::SHORTCUT {
                costs.single_copy.record(bytes, time);
            }
            self.moved += 1;
            return Ok(bytes);
        }
        if sender.is_waiting() || self.moved >= self.limit {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        if let [header, payload @ ..] = slices
            && self.offers_payloads
            && sender.is_worth_offering(payload)
        {
            if Sender::has_room_for(header) {
                sender.offer(slot, header, payload);
                segment.bell(*peer).ring();
                self.moved += 1;
                return Err(io::ErrorKind::WouldBlock.into());
            }
            slices = &slices[..1];
        }
        let bytes = writer.write(&memory, slices);
        drop(memory);
        self.count(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests;
