//! A fast path for small messages, which need no bookkeeping when nothing else is under way. The
//! frames are the usual ones, so either end may use it whether or not the other does.

use std::{
    io::{Read, Write},
    task::Poll,
};

use super::{Fault, INLINE, Session};
use crate::wire::Header;

impl Session {
    /// The most bytes that [`send_now`](Self::send_now) writes.
    pub const SHORTCUT: usize = INLINE + 64;

    /// For [`Transport::send_now`](crate::transport::Transport::send_now). The caller makes sure
    /// that the stream has room for [`SHORTCUT`](Self::SHORTCUT) bytes.
    pub fn send_now(
        &mut self,
        stream: &mut impl Write,
        header: &Header,
        payload: &[u8],
    ) -> Result<bool, Fault> {
        let Some((inbound, outbound)) = &mut self.data else { return Ok(false) };
        let clear = payload.len() <= INLINE && self.writer.is_empty() && !inbound.is_closed();
        if !(clear && outbound.takes_eager(payload.len())) {
            return Ok(false);
        }
        self.writer.frame(header, payload);
        self.write(stream).map(|()| true)
    }

    /// For [`Transport::recv_now`](crate::transport::Transport::recv_now).
    pub fn recv_now(
        &mut self,
        stream: &mut impl Read,
        header: &Header,
        buffer: &mut [u8],
    ) -> Result<Poll<bool>, Fault> {
        let Some((inbound, _)) = &mut self.data else { return Ok(Poll::Ready(false)) };
        if self.body.is_some() || !inbound.is_idle(header.stream) {
            return Ok(Poll::Ready(false));
        }
        let taken = self.reader.take_if_next(stream, header, buffer)?;
        if taken == Poll::Ready(true) {
            inbound.count_taken(buffer.len(), &mut self.writer);
        }
        Ok(taken)
    }
}
