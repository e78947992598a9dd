use std::{
    io::{self, Read},
    ops::Range,
    task::Poll,
};

use super::{Fault, cursor::Cursor, unless_blocked};
use crate::{Landing, wire::Header};

/// Headers and short spans are read through a buffer of this size; longer spans land directly.
const BUFFER: usize = 16 << 10;
/// How much is read along with a header. That much of a long payload is copied twice.
const WITH_HEADER: usize = 2 << 10;

/// A landing, and how far it is filled.
pub(super) struct Filling {
    pub(super) landing: Landing,
    cursor: Cursor,
    pub(super) left: usize,
}

impl Filling {
    pub(super) fn new(landing: Landing) -> Self {
        Self { left: landing.descriptor().bytes(), landing, cursor: Cursor::default() }
    }
}

pub(super) struct Reader {
    buffer: Vec<u8>,
    unread: Range<usize>,
}

impl Default for Reader {
    fn default() -> Self {
        Self { buffer: vec![0; BUFFER], unread: 0..0 }
    }
}

impl Reader {
    /// The next header, unless the stream would block. Messages past `limit` bytes are refused.
    pub(super) fn header(
        &mut self,
        stream: &mut impl Read,
        limit: u64,
    ) -> Result<Option<Header>, Fault> {
        loop {
            if !self.unread.is_empty() {
                let decoded = Header::decode(&self.buffer[self.unread.clone()], limit);
                if let Some((header, length)) = decoded.map_err(Fault::garbled)? {
                    self.unread.start += length;
                    return Ok(Some(header));
                }
            }
            if !self.refill(stream, WITH_HEADER)? {
                return Ok(None);
            }
        }
    }

    /// Takes the next frame if it has this `header` and is all here. Pending if nothing is.
    pub(super) fn take_if_next(
        &mut self,
        stream: &mut impl Read,
        header: &Header,
        payload: &mut [u8],
    ) -> io::Result<Poll<bool>> {
        if self.unread.is_empty() && !self.refill(stream, WITH_HEADER)? {
            return Ok(Poll::Pending);
        }
        let unread = &self.buffer[self.unread.clone()];
        let Some((bytes, rest)) =
            header.strip(unread).and_then(|after| after.split_at_checked(payload.len()))
        else {
            return Ok(Poll::Ready(false));
        };
        payload.copy_from_slice(bytes);
        self.unread.start = self.unread.end - rest.len();
        Ok(Poll::Ready(true))
    }

    /// Reads the rest of `filling`. Returns false if the stream would block first.
    pub(super) fn fill_all(
        &mut self,
        stream: &mut impl Read,
        filling: &mut Filling,
    ) -> io::Result<bool> {
        self.fill(stream, &mut { filling.left }, filling)
    }

    /// Reads `wanted` more bytes of `filling`, and counts them off. Returns false if the stream
    /// would block first.
    pub(super) fn fill(
        &mut self,
        stream: &mut impl Read,
        wanted: &mut usize,
        filling: &mut Filling,
    ) -> io::Result<bool> {
        let (memory, spans) = filling.landing.target();
        while let Some(span) = filling.cursor.rest(spans, *wanted).next() {
            let target = memory.host_mut().and_then(|bytes| bytes.get_mut(span));
            let target = target.ok_or_else(|| io::Error::other("a landing's memory changed"))?;
            let bytes = if !self.unread.is_empty() {
                let bytes = target.len().min(self.unread.len());
                target[..bytes].copy_from_slice(&self.buffer[self.unread.start..][..bytes]);
                self.unread.start += bytes;
                bytes
            } else if target.len() >= BUFFER.min(*wanted) {
                let Some(bytes) = unless_blocked(stream.read(target))? else { return Ok(false) };
                bytes
            } else if self.refill(stream, BUFFER)? {
                0
            } else {
                return Ok(false);
            };
            filling.cursor.advance(spans, bytes);
            filling.left -= bytes;
            *wanted -= bytes;
        }
        Ok(true)
    }

    fn refill(&mut self, stream: &mut impl Read, up_to: usize) -> io::Result<bool> {
        if !self.unread.is_empty() {
            self.buffer.copy_within(self.unread.clone(), 0);
        }
        self.unread = 0..self.unread.len();
        let read = unless_blocked(stream.read(&mut self.buffer[self.unread.end..up_to]))?;
        self.unread.end += read.unwrap_or(0);
        Ok(read.is_some())
    }
}
