//! Packing a message's spans into one contiguous buffer, so that each message is one call to NCCL.
//!
//! NCCL queues work for each call, so a call for each span would not scale to the hundreds of
//! thousands that a message may have.

use std::{iter, ops::Range};

use comm_core::{CommError, CommResult, Segment, segments};
use cudarc::driver::{CudaSlice, sys::CUdeviceptr};

use crate::{buffer::Slice, session::Session};

/// The spans of a payload in device memory, which are known to lie within it.
pub(crate) struct Payload {
    address: CUdeviceptr,
    spans: Vec<Range<usize>>,
    /// The contiguous buffer that NCCL reads or writes. A payload of one span needs none.
    packed: Option<CUdeviceptr>,
}

impl Payload {
    /// The `spans` of the `size` bytes at `address`. If it needs a buffer to be packed in, that is
    /// added to `buffers`, which must be kept as long as the memory.
    pub(crate) fn new(
        session: &Session,
        address: CUdeviceptr,
        size: usize,
        spans: &[Range<usize>],
        buffers: &mut Vec<CudaSlice<u8>>,
    ) -> CommResult<Self> {
        // Safe code can put other memory into a landing after its spans were checked.
        if let Some(span) = spans.iter().find(|span| span.end > size) {
            let text = format!("the span {span:?} is not within its {size} bytes of device memory");
            return Err(CommError::InvalidConfig(text));
        }
        let mut payload = Self { address, spans: spans.to_vec(), packed: None };
        if spans.len() > 1 {
            let mut buffer = session.allocate(payload.bytes())?;
            payload.packed = Some(buffer.address_mut(session.stream()));
            buffers.push(buffer);
        }
        Ok(payload)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.spans.iter().map(Range::len).sum()
    }

    /// Where its one run of bytes starts.
    pub(crate) fn start(&self) -> CUdeviceptr {
        self.packed.unwrap_or(self.address + self.spans.first().map_or(0, |span| span.start as u64))
    }

    pub(crate) fn pack(&self, session: &Session) -> CommResult<()> {
        self.copies().try_for_each(|copy| session.copy(copy.packed, copy.span, copy.bytes))
    }

    pub(crate) fn unpack(&self, session: &Session) -> CommResult<()> {
        self.copies().try_for_each(|copy| session.copy(copy.span, copy.packed, copy.bytes))
    }

    fn copies(&self) -> impl Iterator<Item = SpanCopy> {
        self.packed.into_iter().flat_map(move |packed| {
            let runs = segments(self.spans.iter().cloned(), iter::once(0..self.bytes()));
            runs.map(move |Segment { from, to, len }| SpanCopy {
                span: self.address + from as u64,
                packed: packed + to as u64,
                bytes: len,
            })
        })
    }
}

/// The two addresses of one span.
struct SpanCopy {
    span: CUdeviceptr,
    packed: CUdeviceptr,
    bytes: usize,
}
