use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    ops::Range,
};

use comm_core::{
    Message,
    transport::{Completion, Stream},
    wire::{Header, Kind, control},
};

use super::cursor::Cursor;
use crate::protocol::Control;

/// The most slices that one system call takes.
const SLICES: usize = 1024;

#[derive(Default)]
pub(super) struct Writer {
    frames: VecDeque<Queued>,
}

struct Queued {
    header: Vec<u8>,
    header_written: usize,
    payload: Option<Message>,
    cursor: Cursor,
    done: Option<Completion>,
}

fn spans(payload: &Option<Message>) -> &[Range<usize>] {
    payload.as_ref().map_or(&[], Message::spans)
}

impl Writer {
    pub(super) fn push(&mut self, header: &Header, payload: Option<(Message, Completion)>) {
        let (payload, done) = payload.unzip();
        self.enqueue(header, payload, done);
    }

    pub(super) fn push_control(&mut self, message: &Control) {
        match control::encode(message) {
            Ok(bytes) => {
                let payload = Message::from_vec(bytes);
                let descriptor = payload.descriptor().clone();
                let header = Header { kind: Kind::Control, stream: Stream(0), descriptor };
                self.enqueue(&header, Some(payload), None);
            }
            // Only an error with a huge text can be too long, and a short one says so instead.
            Err(error) => self.push_control(&Control::Abort(error)),
        }
    }

    fn enqueue(&mut self, header: &Header, payload: Option<Message>, done: Option<Completion>) {
        let (header, cursor) = (header.encode(), Cursor::default());
        self.frames.push_back(Queued { header, header_written: 0, payload, cursor, done });
    }

    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub(super) fn holds_a_send(&self) -> bool {
        self.frames.iter().any(|frame| frame.done.is_some())
    }

    /// The next bytes to write, where they lie.
    pub(super) fn slices(&self) -> io::Result<Vec<IoSlice<'_>>> {
        let slices = self.frames.iter().flat_map(|frame| {
            let memory = frame.payload.as_ref().and_then(|payload| payload.memory().host());
            let payload = frame.cursor.rest(spans(&frame.payload)).map(move |s| memory?.get(s));
            [frame.header.get(frame.header_written..)].into_iter().chain(payload)
        });
        let slices = slices.take(SLICES).map(|slice| slice.map(IoSlice::new));
        slices.collect::<Option<_>>().ok_or_else(|| io::Error::other("a message's memory changed"))
    }

    pub(super) fn advance(&mut self, mut bytes: usize) {
        while let Some(frame) = self.frames.front_mut() {
            let of_header = bytes.min(frame.header.len() - frame.header_written);
            frame.header_written += of_header;
            let spans = spans(&frame.payload);
            bytes = frame.cursor.advance(spans, bytes - of_header);
            if frame.header_written < frame.header.len() || !frame.cursor.is_done(spans) {
                return;
            }
            let done = frame.done.take();
            self.frames.pop_front();
            done.into_iter().for_each(Completion::sent);
        }
    }
}
