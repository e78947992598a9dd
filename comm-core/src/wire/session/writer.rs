use std::{
    collections::VecDeque,
    io::{self, IoSlice, Write},
};

use smallvec::SmallVec;

use super::{CHUNK, INLINE, cursor::Cursor, unless_blocked};
use crate::{
    CommError, CommResult, Descriptor, Message,
    transfer::{Completion, Outgoing, Stream},
    wire::{Header, Kind},
};

/// The most slices that one system call takes.
const SLICES: usize = 1024;
/// Written bytes are cleared away when there are this many, even if more are waiting.
const STALE: usize = 64 << 10;

/// Frames on their way out. A send completes when its last byte is in the stream.
#[derive(Default)]
pub(super) struct Writer {
    /// Everything but long payloads, in order.
    staged: Vec<u8>,
    written: usize,
    inline: VecDeque<InlineSend>,
    due: VecDeque<DuePayload>,
    /// Fetched payloads, which go a chunk at a time when nothing else waits.
    bulk: VecDeque<Payload>,
}

/// A send whose payload has been copied into `staged`.
struct InlineSend {
    /// Where its last byte ends in `staged`.
    end: usize,
    done: Completion,
}

/// A long payload whose header is in `staged`. It is written from the sender's own memory.
struct DuePayload {
    /// The position in `staged` at which it belongs in the stream.
    at: usize,
    /// The bytes of its current frame that are not yet written.
    frame_left: usize,
    payload: Payload,
}

struct Payload {
    message: Message,
    cursor: Cursor,
    left: usize,
    done: Completion,
}

impl From<Outgoing> for Payload {
    fn from(Outgoing { message, done, .. }: Outgoing) -> Self {
        Self { left: message.descriptor().bytes(), message, cursor: Cursor::default(), done }
    }
}

impl Writer {
    pub(super) fn header(&mut self, kind: Kind, stream: Stream, descriptor: &Descriptor) {
        Header::append(kind, stream, descriptor, &mut self.staged);
    }

    /// A frame that holds nothing but a number.
    pub(super) fn signal(&mut self, kind: Kind, number: u64) {
        self.header(kind, Stream(0), &Descriptor::of_bytes(0).tagged(number));
    }

    pub(super) fn frame(&mut self, header: &Header, payload: &[u8]) {
        self.header(header.kind, header.stream, &header.descriptor);
        self.staged.extend_from_slice(payload);
    }

    pub(super) fn control(&mut self, bytes: &[u8]) {
        let descriptor = Descriptor::of(bytes);
        self.frame(&Header { kind: Kind::Control, stream: Stream(0), descriptor }, bytes);
    }

    pub(super) fn eager(&mut self, send: Outgoing) -> CommResult<()> {
        let (message, bytes) = (&send.message, send.message.descriptor().bytes());
        self.header(Kind::Eager, send.stream, message.descriptor());
        if bytes > INLINE {
            self.due.push_back(DuePayload {
                at: self.staged.len(),
                frame_left: bytes,
                payload: send.into(),
            });
            return Ok(());
        }
        for span in message.spans() {
            let bytes = message.memory().host().and_then(|memory| memory.get(span.clone()));
            let bytes = bytes.ok_or_else(|| CommError::InvalidConfig(CHANGED.into()))?;
            self.staged.extend_from_slice(bytes);
        }
        drop(send.message);
        self.inline.push_back(InlineSend { end: self.staged.len(), done: send.done });
        Ok(())
    }

    pub(super) fn fetched(&mut self, send: Outgoing) {
        self.bulk.push_back(send.into());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.written == self.staged.len() && !self.holds_a_send()
    }

    pub(super) fn holds_a_send(&self) -> bool {
        !(self.inline.is_empty() && self.due.is_empty() && self.bulk.is_empty())
    }

    pub(super) fn flush(&mut self, stream: &mut impl Write) -> io::Result<()> {
        while !self.is_empty() {
            if self.due.is_empty()
                && let Some(payload) = self.bulk.pop_front()
            {
                let bytes = payload.left.min(CHUNK);
                self.header(Kind::Chunk, Stream(0), &Descriptor::of_bytes(bytes));
                self.due.push_back(DuePayload {
                    at: self.staged.len(),
                    frame_left: bytes,
                    payload,
                });
            }
            let Some(bytes) = unless_blocked(self.write(stream))? else { break };
            self.advance(bytes);
        }
        Ok(())
    }

    /// Writes up to the end of the first long payload, from where that lies.
    fn write(&self, stream: &mut impl Write) -> io::Result<usize> {
        let Some(DuePayload { at, frame_left, payload: Payload { message, cursor, .. } }) =
            self.due.front()
        else {
            return stream.write(&self.staged[self.written..]);
        };
        let memory = message.memory().host();
        let spans = cursor.rest(message.spans(), *frame_left).map(|span| memory?.get(span));
        let slices = [self.staged.get(self.written..*at)].into_iter().chain(spans).take(SLICES);
        let slices: Option<SmallVec<[_; 4]>> = slices.map(|s| s.map(IoSlice::new)).collect();
        stream.write_vectored(&slices.ok_or_else(|| io::Error::other(CHANGED))?)
    }

    fn advance(&mut self, bytes: usize) {
        if self.written + bytes == self.staged.len() && !self.holds_a_send() {
            self.written = 0;
            return self.staged.clear();
        }
        let staged = bytes.min(self.due.front().map_or(usize::MAX, |due| due.at - self.written));
        self.written += staged;
        while let Some(send) = self.inline.pop_front_if(|send| send.end <= self.written) {
            send.done.sent();
        }
        if let Some(DuePayload { frame_left, payload, .. }) = self.due.front_mut() {
            payload.cursor.advance(payload.message.spans(), bytes - staged);
            payload.left -= bytes - staged;
            *frame_left -= bytes - staged;
        }
        let written = self.due.pop_front_if(|due| due.frame_left == 0 && due.at == self.written);
        match written.map(|due| due.payload) {
            Some(Payload { message, left: 0, done, .. }) => {
                drop(message);
                done.sent();
            }
            Some(unfinished) => self.bulk.push_front(unfinished),
            None => {}
        }
        if self.written == self.staged.len() || self.written >= STALE.max(self.staged.len() / 2) {
            self.staged.drain(..self.written);
            self.inline.iter_mut().for_each(|send| send.end -= self.written);
            self.due.iter_mut().for_each(|due| due.at -= self.written);
            self.written = 0;
        }
    }
}

const CHANGED: &str = "a message's memory changed while it was being sent";
