//! Page-locked host memory, the only kind that a GPU copies without making the host wait.
#![allow(unsafe_code)]

use std::{
    collections::{HashMap, VecDeque},
    mem::ManuallyDrop,
    slice,
};

use comm_core::Memory;

use super::{
    card::{Card, lock},
    driver::Handle,
    event::Event,
};
use crate::error::Result;

const SMALLEST: usize = 4096;

/// The blocks that are not in use, by their size and with the oldest first. None is ever freed, since
/// that would wait for the whole device.
pub(super) type PinnedPool = HashMap<usize, VecDeque<Block>>;

pub(super) struct Block {
    address: usize,
    capacity: usize,
    /// The end of its last copy.
    copied: Event,
}

/// A block of the pool. It may be dropped during a copy, and is not given out again before the end.
pub(super) struct Pinned {
    card: &'static Card,
    block: ManuallyDrop<Block>,
    size: usize,
}

impl Pinned {
    /// So many bytes, which may hold anything.
    pub(super) fn new(card: &'static Card, size: usize) -> Result<Self> {
        let capacity = size.max(SMALLEST).checked_next_power_of_two().unwrap_or(size);
        let mut pool = lock(&card.pinned);
        let spare = pool.entry(capacity).or_default();
        let is_free = spare.front().map_or(Ok(false), |oldest| oldest.copied.is_reached())?;
        let reused = spare.pop_front_if(|_| is_free);
        drop(pool);
        let block = reused.map_or_else(|| Block::new(card, capacity), Ok)?;
        Ok(Self { card, block: ManuallyDrop::new(block), size })
    }

    pub(super) fn with_bytes(card: &'static Card, bytes: &[u8]) -> Result<Self> {
        let mut pinned = Self::new(card, bytes.len())?;
        pinned.bytes_mut().copy_from_slice(bytes);
        Ok(pinned)
    }

    /// It is the same for the host and for kernels. Whoever gives it to one must then record
    /// [`copied`](Self::copied).
    #[cfg(feature = "nccl")]
    pub(super) fn address(&self) -> u64 {
        self.block.address as u64
    }

    pub(super) fn copied(&self) -> &Event {
        &self.block.copied
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the block has so many bytes, and whoever starts a copy into it waits for the end.
        unsafe { slice::from_raw_parts(self.block.address as *const u8, self.size) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and it is borrowed alone.
        unsafe { slice::from_raw_parts_mut(self.block.address as *mut u8, self.size) }
    }

    /// Queues a copy of all of it to the device.
    ///
    /// # Safety
    ///
    /// There must be room at `target` when `stream` gets to the copy.
    pub(super) unsafe fn copy_to(&self, target: u64, stream: Handle) -> Result<()> {
        let source = self.block.address as *const u8;
        // SAFETY: the block is never freed, and the caller answers for the target.
        self.card.call("copy to the GPU", |cu| unsafe {
            (cu.copy_up)(target, source, self.size, stream)
        })?;
        self.copied().record(stream)
    }

    /// Queues a copy from the device that fills it.
    ///
    /// # Safety
    ///
    /// There must be so many bytes at `source` when `stream` gets to the copy. The host must not use
    /// the block until it is [copied](Self::copied).
    pub(super) unsafe fn copy_from(&mut self, source: u64, stream: Handle) -> Result<()> {
        let target = self.block.address as *mut u8;
        // SAFETY: the block is never freed, and the caller answers for the rest.
        self.card.call("copy from the GPU", |cu| unsafe {
            (cu.copy_down)(target, source, self.size, stream)
        })?;
        self.copied().record(stream)
    }
}

impl Block {
    fn new(card: &'static Card, capacity: usize) -> Result<Self> {
        let (copied, mut address) = (Event::new(card)?, std::ptr::null_mut());
        // SAFETY: it writes one pointer.
        card.call(&format!("lock {capacity} bytes of host memory"), |cu| unsafe {
            (cu.allocate_pinned)(&mut address, capacity, 0)
        })?;
        // SAFETY: it has so many bytes, which must have values before a slice is made of them.
        unsafe { address.write_bytes(0, capacity) };
        Ok(Self { address: address as usize, capacity, copied })
    }
}

impl Memory for Pinned {
    fn size(&self) -> usize {
        self.size
    }

    fn host(&self) -> Option<&[u8]> {
        Some(self.bytes())
    }

    fn host_mut(&mut self) -> Option<&mut [u8]> {
        Some(self.bytes_mut())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let block = unsafe { ManuallyDrop::take(&mut self.block) };
        lock(&self.card.pinned).entry(block.capacity).or_default().push_back(block);
    }
}
