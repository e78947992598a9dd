use std::{ops::Range, sync::Arc};

use comm_core::{CommError, Descriptor, Group, Landing, Message};

use super::piece::Held;
use crate::{Result, kernel::Storage};

/// Where memory comes from, and how it meets a transport. By default the transport takes it as it is.
pub(crate) trait Depot<M: Storage>: Send {
    fn allocate(&self, bytes: usize) -> Result<M>;

    /// A message of the `spans` of `memory`.
    fn message(
        &mut self,
        descriptor: Descriptor,
        memory: Arc<M>,
        spans: &mut dyn Iterator<Item = Range<usize>>,
    ) -> Result<Message> {
        Ok(Message::new(descriptor, memory, spans)?)
    }

    /// Awaits a message at the start of `memory`.
    fn landing(&mut self, descriptor: Descriptor, memory: M) -> Result<Landing> {
        let front = 0..descriptor.bytes();
        Ok(Landing::new(descriptor, memory, [front])?)
    }

    /// The memory of that landing, once it is filled.
    fn landed(&mut self, message: Message) -> Option<Arc<M>> {
        message.into_memory()
    }

    /// Whether kernels only join a queue. Each is then started before the batch that it overlaps is
    /// posted, so that the device has work while the host waits for the batch's memory.
    fn queues(&self) -> bool {
        false
    }

    /// Waits until the messages and landings that it has made can be posted, or the job fails.
    fn settle(&mut self, _job: &Group) -> Result<()> {
        Ok(())
    }
}

/// Memory for blocks, kept from step to step and from call to call.
pub(crate) struct Spares<M> {
    pub(crate) depot: Box<dyn Depot<M>>,
    free: Vec<M>,
}

impl<M: Storage> Spares<M> {
    pub(crate) fn new(depot: impl Depot<M> + 'static) -> Self {
        Self { depot: Box::new(depot), free: Vec::new() }
    }

    pub(super) fn take(&mut self, bytes: usize) -> Result<M> {
        self.free.sort_by_key(M::size);
        match self.free.iter().position(|spare| spare.size() >= bytes) {
            Some(smallest) => Ok(self.free.remove(smallest)),
            None => {
                // Replacing one that is too small keeps their number at what a step needs.
                self.free.pop();
                self.depot.allocate(bytes)
            }
        }
    }

    pub(super) fn landing(&mut self, descriptor: Descriptor) -> Result<Landing> {
        let memory = self.take(descriptor.bytes())?;
        self.depot.landing(descriptor, memory)
    }

    /// The memory that the next of a batch's `messages` landed in.
    pub(super) fn landed(
        &mut self,
        messages: &mut impl Iterator<Item = Message>,
    ) -> Result<Arc<M>> {
        let text = "the transport did not fill the memory that it was given";
        let memory = messages.next().and_then(|message| self.depot.landed(message));
        Ok(memory.ok_or_else(|| CommError::Serialization(text.into()))?)
    }

    pub(super) fn give(&mut self, memory: M) {
        self.free.push(memory);
    }

    pub(super) fn keep(&mut self, used: Held<M>) {
        self.reclaim(used.array.memory);
    }

    /// Keeps the memory, unless a transport has yet to let go of it.
    pub(super) fn reclaim(&mut self, memory: Arc<M>) {
        self.free.extend(Arc::into_inner(memory));
    }
}
