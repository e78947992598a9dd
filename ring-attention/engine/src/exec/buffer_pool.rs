use std::sync::Arc;

use comm_core::Memory;

use crate::{device::Device, error::Result};

/// A device's buffers for rows in flight, kept from step to step and from call to call.
pub(crate) struct BufferPool<D: Device> {
    /// Whose memory they are.
    pub(crate) device: D,
    free: Vec<D::Buffer>,
}

impl<D: Device> BufferPool<D> {
    pub(crate) fn new(device: &D) -> Self {
        Self { device: device.clone(), free: Vec::new() }
    }

    /// At least so many bytes, which may hold anything.
    pub(super) fn take(&mut self, bytes: usize) -> Result<D::Buffer> {
        self.free.sort_by_key(Memory::size);
        match self.free.iter().position(|buffer| buffer.size() >= bytes) {
            Some(smallest) => Ok(self.free.remove(smallest)),
            None => {
                // Replacing one that is too small keeps their number at what a step needs.
                self.free.pop();
                self.device.allocate(bytes)
            }
        }
    }

    pub(super) fn give(&mut self, buffer: D::Buffer) {
        self.free.push(buffer);
    }

    /// Keeps the buffer, unless a transport has yet to let go of it.
    pub(super) fn reclaim(&mut self, buffer: Arc<D::Buffer>) {
        self.free.extend(Arc::into_inner(buffer));
    }
}
