use std::{io, ops::Range};

use comm_core::{
    Landing, Message,
    wire::{Header, Kind, control},
};

use super::{Fault, cursor::Cursor};
use crate::protocol::Control;

/// Headers and short spans are read through a buffer of this size; longer spans land directly.
const BUFFER: usize = 32 << 10;

pub(crate) enum Frame {
    Control(Control),
    /// The start of a message. If a payload follows, give the link a landing before reading on.
    Header(Header),
    Payload(Message),
}

pub(super) struct Reader {
    buffer: Vec<u8>,
    unread: Range<usize>,
    body: Option<Body>,
}

struct Body {
    landing: Landing,
    cursor: Cursor,
    is_control: bool,
}

impl Reader {
    pub(super) fn new() -> Self {
        Self { buffer: vec![0; BUFFER], unread: 0..0, body: None }
    }

    pub(super) fn land(&mut self, landing: Landing) {
        self.body = Some(Body { landing, cursor: Cursor::default(), is_control: false });
    }

    /// The next frame, from bytes that `read` supplies until it gives `None`.
    pub(super) fn next(
        &mut self,
        limit: u64,
        mut read: impl FnMut(&mut [u8]) -> io::Result<Option<usize>>,
    ) -> Result<Option<Frame>, Fault> {
        loop {
            if let Some(body) = &mut self.body {
                let (memory, spans) = body.landing.target();
                let Some(span) = body.cursor.rest(spans).next() else { return self.finish() };
                let target = memory.host_mut().and_then(|bytes| bytes.get_mut(span));
                let target =
                    target.ok_or_else(|| io::Error::other("a landing's memory changed"))?;
                if !self.unread.is_empty() {
                    let bytes = target.len().min(self.unread.len());
                    target[..bytes].copy_from_slice(&self.buffer[self.unread.start..][..bytes]);
                    self.unread.start += bytes;
                    body.cursor.advance(spans, bytes);
                    continue;
                }
                if target.len() >= BUFFER {
                    let Some(bytes) = read(target)? else { return Ok(None) };
                    body.cursor.advance(spans, bytes);
                    continue;
                }
            } else if let Some((header, length)) =
                Header::decode(&self.buffer[self.unread.clone()], limit)?
            {
                self.unread.start += length;
                if header.kind != Kind::Control {
                    return Ok(Some(Frame::Header(header)));
                }
                let landing = Landing::allocate(header.descriptor)?;
                self.body = Some(Body { landing, cursor: Cursor::default(), is_control: true });
                continue;
            }
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            let Some(bytes) = read(&mut self.buffer[self.unread.end..])? else { return Ok(None) };
            self.unread.end += bytes;
        }
    }

    fn finish(&mut self) -> Result<Option<Frame>, Fault> {
        let Some(Body { landing, is_control, .. }) = self.body.take() else { return Ok(None) };
        let message = landing.filled();
        if !is_control {
            return Ok(Some(Frame::Payload(message)));
        }
        Ok(Some(Frame::Control(control::decode(&message.into_vec::<u8>()?)?)))
    }
}
