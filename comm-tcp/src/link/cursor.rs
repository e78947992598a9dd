use std::ops::Range;

/// How far the transfer of a payload's spans has come.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    span: usize,
    offset: usize,
}

impl Cursor {
    /// The byte ranges that are still to move.
    pub(super) fn rest(self, spans: &[Range<usize>]) -> impl Iterator<Item = Range<usize>> {
        let mut offset = self.offset;
        spans[self.span..]
            .iter()
            .map(move |span| span.start + std::mem::take(&mut offset)..span.end)
    }

    /// Moves on by up to `bytes`, and returns those left over past the last span.
    pub(super) fn advance(&mut self, spans: &[Range<usize>], mut bytes: usize) -> usize {
        while let Some(span) = spans.get(self.span) {
            let left = span.len() - self.offset;
            if bytes < left {
                self.offset += bytes;
                return 0;
            }
            bytes -= left;
            *self = Self { span: self.span + 1, offset: 0 };
        }
        bytes
    }

    pub(super) fn is_done(self, spans: &[Range<usize>]) -> bool {
        self.span == spans.len()
    }
}
