use std::sync::Arc;

use super::piece::Held;
use crate::{Result, kernel::Storage};

/// Memory for blocks, kept from step to step and from call to call.
pub(crate) struct Spares<M>(Vec<M>);

impl<M> Default for Spares<M> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<M: Storage> Spares<M> {
    pub(super) fn take(&mut self, bytes: usize) -> Result<M> {
        self.0.sort_by_key(M::size);
        match self.0.iter().position(|spare| spare.size() >= bytes) {
            Some(smallest) => Ok(self.0.remove(smallest)),
            None => {
                // Replacing one that is too small keeps their number at what a step needs.
                self.0.pop();
                M::allocate(bytes)
            }
        }
    }

    pub(super) fn give(&mut self, memory: M) {
        self.0.push(memory);
    }

    pub(super) fn keep(&mut self, used: Held<M>) {
        self.reclaim(used.array.memory);
    }

    /// Keeps the memory, unless a transport has yet to let go of it.
    pub(super) fn reclaim(&mut self, memory: Arc<M>) {
        self.0.extend(Arc::into_inner(memory));
    }
}
