//! What a backend implements, and the parts that backends share.
//!
//! A backend is a [`Transport`] wrapped in a [`Group`](crate::Group). A [`Mailbox`] pairs its
//! messages with receives; if its ranks share an address space, an [`Inbox`] does all the rest.

mod inbox;
mod mailbox;
mod solo;
mod transfer;

pub use inbox::Inbox;
pub use mailbox::Mailbox;
pub(crate) use solo::Solo;
pub use transfer::{Incoming, Outgoing, Stream, Transfer};

pub use crate::progress::Completion;
use crate::{CommError, Memory};

/// Moves messages between ranks. Dropping it leaves the job cleanly.
///
/// When it fails, a transport first records the error for [`failure`](Self::failure), then drops
/// every transfer that it holds or is later given, which wakes their requests.
pub trait Transport: Send + Sync + 'static {
    /// The name of the backend.
    fn name(&self) -> &'static str;

    /// This rank's number.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn world_size(&self) -> usize;

    /// Starts the transfers, in order, and returns without waiting for a peer. Their peers, sizes
    /// and memory have been checked.
    fn post(&self, batch: Vec<Transfer>);

    /// Fails with `error` and tells every other rank, unless the job has failed already.
    fn abort(&self, error: CommError);

    /// The first error that this rank met or was told of.
    fn failure(&self) -> Option<CommError>;

    /// Whether it can move `memory`. By default, host memory only.
    fn carries(&self, memory: &dyn Memory) -> bool {
        memory.host().is_some()
    }

    /// The lowest rank that is known to run on the host of `peer`. All ranks must answer alike.
    fn host(&self, peer: usize) -> usize {
        peer
    }
}
