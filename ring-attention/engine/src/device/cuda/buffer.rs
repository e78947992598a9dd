//! Memory on an NVIDIA GPU: ours or a framework's, and the copies to it and from it.
#![allow(unsafe_code)]

use std::{any::Any, fmt, sync::Arc};

use comm_core::{Memory, Segment};

use super::{card::Card, driver::Handle, handle::Cuda, pinned::Pinned};
use crate::error::{Error, Result, require, zeroed};

/// Kernels move this many bytes at a time where they can.
const ALIGNMENT: usize = 16;
/// A larger copy between the host and the device goes in pieces, so as to lock little host memory.
const PIECE: usize = 64 << 20;

/// Memory on a [`Cuda`] device. A clone is the same memory.
#[derive(Clone)]
pub struct CudaBuffer {
    pub(super) ordinal: usize,
    address: u64,
    size: usize,
    _owner: Arc<dyn Any + Send + Sync>,
}

/// Memory of the card's pool. Work that is in the stream when it is dropped can still use it.
struct Allocation {
    card: &'static Card,
    stream: Handle,
    address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it was allocated from the pool, and is freed once.
        self.card.within(|cu| unsafe { (cu.free)(self.address, self.stream) }).ok();
    }
}

impl CudaBuffer {
    /// So many `bytes` of a framework's memory on the GPU of this `ordinal`. The `address` must be a
    /// multiple of 16: round it down, and give the view an [offset](crate::Strided::with_offset).
    ///
    /// # Safety
    ///
    /// The bytes must be there, in the GPU's primary context, while `owner` lives and until the work
    /// that calls have queued on them is done. Other streams must not use them meanwhile, except to
    /// read what the calls only read.
    pub unsafe fn foreign(
        ordinal: usize,
        address: u64,
        bytes: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        require!(
            address.is_multiple_of(ALIGNMENT as u64),
            "GPU memory at {address:#x} does not start at a multiple of {ALIGNMENT} bytes"
        );
        Ok(Self { ordinal, address, size: bytes, _owner: Arc::new(owner) })
    }

    /// The device address of its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The address of so many `bytes` from `start`, if it has them.
    pub(super) fn span(&self, start: usize, bytes: usize) -> Result<u64> {
        let size = self.size;
        require!(
            start.checked_add(bytes).is_some_and(|end| end <= size),
            "a GPU buffer of {size} bytes has no {bytes} bytes from {start}"
        );
        Ok(self.address + start as u64)
    }
}

impl Memory for CudaBuffer {
    fn size(&self) -> usize {
        self.size
    }
}

impl fmt::Debug for CudaBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaBuffer({} bytes on GPU {})", self.size, self.ordinal)
    }
}

impl Cuda {
    /// Room for an array, which may hold anything. It is the framework's, if there is one.
    pub(crate) fn scratch(&self, shape: &[usize], element: usize) -> Result<CudaBuffer> {
        let bytes = shape.iter().try_fold(element, |bytes, &axis| bytes.checked_mul(axis));
        let Some(size) = bytes.filter(|&bytes| bytes <= self.properties().memory) else {
            return Err(Error::Exhausted(format!(
                "{shape:?} elements of {element} bytes are more than {self:?} has: use more ranks"
            )));
        };
        let Some(allocator) = &self.allocator else { return self.pooled(size) };
        let buffer = allocator(padded(size))?;
        require!(
            buffer.ordinal == self.card.ordinal && buffer.size >= padded(size),
            "the allocator of {self:?} gave {buffer:?} for {size} bytes"
        );
        Ok(CudaBuffer { size, ..buffer })
    }

    pub(crate) fn zeros(&self, shape: &[usize], element: usize) -> Result<CudaBuffer> {
        let mut buffer = self.scratch(shape, element)?;
        let size = buffer.size;
        self.zero(&mut buffer, size).map(|()| buffer)
    }

    /// A copy of `values` for the kernels that follow. The host does not wait for the device.
    pub(crate) fn table<T: bytemuck::Pod>(&self, values: &[T]) -> Result<CudaBuffer> {
        // Tables are many and small, and a framework's allocator may be slow to reach.
        self.filled(self.pooled(size_of_val(values))?, bytemuck::cast_slice(values))
    }

    pub(super) fn pooled(&self, size: usize) -> Result<CudaBuffer> {
        let (card, stream, mut address) = (self.card, self.stream, 0);
        // SAFETY: it writes one address.
        let status = card
            .within(|cu| unsafe { (cu.allocate)(&mut address, padded(size), card.pool, stream) })?;
        if status != 0 {
            card.driver.check(&format!("allocate {size} bytes"), status)?;
        }
        let _owner = Arc::new(Allocation { card, stream, address });
        Ok(CudaBuffer { ordinal: card.ordinal, address, size, _owner })
    }

    /// Copies `bytes` to the start of a `buffer` that is new.
    pub(super) fn filled(&self, buffer: CudaBuffer, bytes: &[u8]) -> Result<CudaBuffer> {
        for (start, piece) in (0..).step_by(PIECE).zip(bytes.chunks(PIECE)) {
            if start > 0 {
                self.synchronize()?;
            }
            let target = buffer.span(start, piece.len())?;
            // SAFETY: the span is checked, and is not freed before the stream is past the copy.
            unsafe { Pinned::with_bytes(self.card, piece)?.copy_to(target, self.stream)? };
        }
        Ok(buffer)
    }

    /// Waits for the stream, and returns a copy.
    pub(super) fn read(&self, buffer: &CudaBuffer) -> Result<Vec<u8>> {
        self.check_owner("the buffer", buffer)?;
        let mut bytes = zeroed::<u8>(&[buffer.size])?;
        for (start, piece) in (0..).step_by(PIECE).zip(bytes.chunks_mut(PIECE)) {
            let mut pinned = Pinned::new(self.card, piece.len())?;
            // SAFETY: the span is checked, and the block is read only after the wait.
            unsafe { pinned.copy_from(buffer.span(start, piece.len())?, self.stream)? };
            pinned.copied().wait(|| Ok(()))?;
            piece.copy_from_slice(pinned.bytes());
        }
        Ok(bytes)
    }

    /// Zeroes the first so many bytes.
    pub(super) fn zero(&self, target: &mut CudaBuffer, bytes: usize) -> Result<()> {
        let address = target.span(0, bytes)?;
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the span is checked.
        self.card.call("clear memory", |cu| unsafe { (cu.fill)(address, 0, bytes, self.stream) })
    }

    /// Queues one copy within the device.
    pub(crate) fn copy(
        &self,
        target: &mut CudaBuffer,
        source: &CudaBuffer,
        Segment { from, to, len }: Segment,
    ) -> Result<()> {
        let (to, from) = (target.span(to, len)?, source.span(from, len)?);
        if len == 0 {
            return Ok(());
        }
        // SAFETY: both spans are checked.
        self.card.call("copy memory", |cu| unsafe { (cu.copy)(to, from, len, self.stream) })
    }

    pub(super) fn check_owner(&self, name: &str, buffer: &CudaBuffer) -> Result<()> {
        let (own, other) = (self.card.ordinal, buffer.ordinal);
        require!(own == other, "{name} is on GPU {other}, but the call is on GPU {own}");
        Ok(())
    }
}

/// What is allocated for so many bytes.
fn padded(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(ALIGNMENT)
}
