use std::{ops::Range, sync::Arc};

use comm_core::{Descriptor, Group, Landing, Memory, Message};

use crate::error::Result;

/// How a device's buffers meet a transport. By default the transport takes them as they are.
pub(crate) trait Staging<B: Memory>: Send {
    /// A message of the `spans` of `buffer`, which rise.
    fn message(
        &mut self,
        descriptor: Descriptor,
        buffer: Arc<B>,
        spans: &mut dyn Iterator<Item = Range<usize>>,
    ) -> Result<Message> {
        Ok(Message::new(descriptor, buffer, spans)?)
    }

    /// Awaits a message at the start of `buffer`.
    fn landing(&mut self, descriptor: Descriptor, buffer: B) -> Result<Landing> {
        let front = 0..descriptor.bytes();
        Ok(Landing::new(descriptor, buffer, [front])?)
    }

    /// Called when the transport has completed a batch, before its buffers are used again.
    fn end_batch(&mut self) -> Result<()> {
        Ok(())
    }

    /// The buffer of that landing, once it is filled.
    fn landed(&mut self, message: Message) -> Result<Option<Arc<B>>> {
        Ok(message.into_memory())
    }

    /// Whether the host waits for a queue of kernels before it posts a batch. The kernel that the batch
    /// overlaps is then launched first, so that the device has work meanwhile.
    fn is_asynchronous(&self) -> bool {
        false
    }

    /// Waits until the messages and landings that it has made can be posted, or the job fails.
    fn flush(&mut self, _job: &Group) -> Result<()> {
        Ok(())
    }
}

/// For buffers that every transport can carry.
pub(crate) struct Unstaged;

impl<B: Memory> Staging<B> for Unstaged {}
