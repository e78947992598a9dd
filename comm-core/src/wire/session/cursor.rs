use std::ops::Range;

/// A position in a payload's spans, from which a partial read or write goes on.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    span: usize,
    offset: usize,
}

impl Cursor {
    /// The ranges of the next `bytes` that are to move.
    pub(super) fn rest(
        self,
        spans: &[Range<usize>],
        mut bytes: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<'_> {
        let mut offset = self.offset;
        spans[self.span..].iter().map_while(move |span| {
            let start = span.start + std::mem::take(&mut offset);
            let length = bytes.min(span.end - start);
            bytes -= length;
            (length > 0).then_some(start..start + length)
        })
    }

    pub(super) fn advance(&mut self, spans: &[Range<usize>], bytes: usize) {
        self.offset += bytes;
        while let Some(span) = spans.get(self.span).filter(|span| span.len() <= self.offset) {
            *self = Self { span: self.span + 1, offset: self.offset - span.len() };
        }
    }
}
