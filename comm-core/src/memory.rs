use std::{any::Any, ops::Range};

use smallvec::SmallVec;

use crate::{CommError, CommResult, Element};

/// Storage that a message is read from or lands in: host memory, or an opaque region of a device.
///
/// A transport that knows a device's type downcasts to it. The size must not change while a
/// transfer holds the memory.
pub trait Memory: Any + Send + Sync {
    /// The size in bytes.
    fn size(&self) -> usize;

    /// The bytes, if the host can read them.
    fn host(&self) -> Option<&[u8]> {
        None
    }

    /// The bytes, if the host can write them.
    fn host_mut(&mut self) -> Option<&mut [u8]> {
        None
    }
}

impl<T: Element> Memory for Vec<T> {
    fn size(&self) -> usize {
        size_of_val(self.as_slice())
    }

    fn host(&self) -> Option<&[u8]> {
        Some(bytemuck::cast_slice(self))
    }

    fn host_mut(&mut self) -> Option<&mut [u8]> {
        Some(bytemuck::cast_slice_mut(self))
    }
}

/// Bytes that are contiguous both in the source of a copy and in its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Where they start in the source.
    pub from: usize,
    /// Where they start in the target.
    pub to: usize,
    /// How many they are. It is never 0.
    pub len: usize,
}

/// Pairs the bytes of the spans `from`, in order, with those of the spans `to`. The two lists may
/// be cut in different places, and the pairing stops when either runs out.
///
/// ```
/// use comm_core::{Segment, segments};
///
/// let pairs: Vec<_> = segments([0..3, 8..9], [4..6, 10..12]).collect();
/// assert_eq!(pairs[1], Segment { from: 2, to: 10, len: 1 });
/// ```
pub fn segments(
    from: impl IntoIterator<Item = Range<usize>>,
    to: impl IntoIterator<Item = Range<usize>>,
) -> impl Iterator<Item = Segment> {
    let (mut sources, mut targets) = (from.into_iter(), to.into_iter());
    let (mut source, mut target) = (0..0, 0..0);
    std::iter::from_fn(move || {
        while source.is_empty() {
            source = sources.next()?;
        }
        while target.is_empty() {
            target = targets.next()?;
        }
        let len = source.len().min(target.len());
        let segment = Segment { from: source.start, to: target.start, len };
        (source.start, target.start) = (source.start + len, target.start + len);
        Some(segment)
    })
}

/// Byte ranges of one [`Memory`], in rising order, none of them empty or touching another.
#[derive(Clone, Debug)]
pub(crate) struct Spans(SmallVec<[Range<usize>; 1]>);

impl Spans {
    pub(crate) fn first(bytes: usize) -> Self {
        let all = 0..bytes;
        Self(if bytes > 0 { SmallVec::from_buf([all]) } else { SmallVec::new() })
    }

    /// Checks that `ranges` rise, lie within `size` bytes and cover `total` bytes in all.
    pub(crate) fn new(
        ranges: impl IntoIterator<Item = Range<usize>>,
        size: usize,
        total: usize,
    ) -> CommResult<Self> {
        let Self(mut spans) = Self::first(0);
        for range in ranges.into_iter().filter(|range| range.start != range.end) {
            let floor = spans.last().map_or(0, |last| last.end);
            if range.start < floor || range.end < range.start || range.end > size {
                return Err(CommError::InvalidConfig(format!(
                    "the span {range:?} is not within {floor}..{size}: spans must rise, and lie \
                     in their memory"
                )));
            }
            match spans.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => spans.push(range),
            }
        }
        let covered: usize = spans.iter().map(Range::len).sum();
        if covered != total {
            return Err(CommError::InvalidConfig(format!(
                "the spans cover {covered} bytes, but the shape and type give {total}"
            )));
        }
        Ok(Self(spans))
    }

    pub(crate) fn ranges(&self) -> &[Range<usize>] {
        &self.0
    }

    /// Copies these spans of `source` to the `target_spans` of `target`, which cover as many bytes.
    pub(crate) fn copy(
        &self,
        source: &[u8],
        target_spans: &[Range<usize>],
        target: &mut [u8],
    ) -> CommResult<()> {
        let ends_past = |spans: &[Range<usize>], size| spans.last().is_some_and(|s| s.end > size);
        if ends_past(&self.0, source.len()) || ends_past(target_spans, target.len()) {
            let text = "a message's memory has shrunk since its spans were checked";
            return Err(CommError::InvalidConfig(text.into()));
        }
        for Segment { from, to, len } in
            segments(self.0.iter().cloned(), target_spans.iter().cloned())
        {
            target[to..][..len].copy_from_slice(&source[from..][..len]);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn touching_spans_merge_and_empty_ones_vanish() {
        let spans = Spans::new([0..2, 2..4, 5..5, 6..8], 8, 6).unwrap();
        assert_eq!(spans.ranges(), [0..4, 6..8]);
    }

    #[test]
    fn spans_that_overlap_overrun_or_miscount_are_refused() {
        assert!(Spans::new([0..4, 3..5], 8, 6).is_err());
        assert!(Spans::new([0..4, 7..9], 8, 6).is_err());
        assert!(Spans::new([0..4, 5..6], 8, 6).is_err());
    }

    #[test]
    fn bytes_keep_their_order_between_unlike_spans() {
        let from = Spans::new([0..3, 5..7], 8, 5).unwrap();
        let to = Spans::new([1..2, 3..6, 7..8], 8, 5).unwrap();
        let mut target = [0; 8];
        from.copy(&[1, 2, 3, 4, 5, 6, 7, 8], to.ranges(), &mut target).unwrap();
        assert_eq!(target, [0, 1, 0, 2, 3, 6, 0, 7]);
    }

    #[test]
    fn memory_that_is_shorter_than_its_spans_is_an_error() {
        let spans = Spans::first(4);
        assert!(spans.copy(&[0; 3], spans.ranges(), &mut [0; 4]).is_err());
        assert!(spans.copy(&[0; 4], spans.ranges(), &mut [0; 3]).is_err());
    }
}
