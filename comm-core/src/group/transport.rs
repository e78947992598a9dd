//! The trait through which a group uses its backend. It lies beside [`Group`] because each names
//! the other, and is public as `transport::Transport`.

use std::{task::Poll, time::Instant};

use crate::{CommError, CommResult, Group, Memory, transfer::Transfer, wire::Header};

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

    /// Called over and over by a thread that waits, so that it can move the data itself. It must
    /// not block. Returns whether anything moved.
    fn progress(&self) -> bool {
        false
    }

    /// Says that transfers are under way, and that no thread is about to call
    /// [`progress`](Self::progress). They must complete whether or not this is called.
    fn rest(&self) {}

    /// A shortcut for blocking calls, where posting would cost more than the message: completes a
    /// send at once, in order with those that are posted, or declines it.
    fn send_now(&self, _peer: usize, _header: &Header, _payload: &[u8]) -> bool {
        false
    }

    /// Likewise, completes a receive if the next message from `peer` has this very header and is
    /// here, or declines it. Pending asks to be called again, which is done for a few microseconds.
    fn recv_now(&self, _peer: usize, _header: &Header, _buffer: &mut [u8]) -> Poll<bool> {
        Poll::Ready(false)
    }

    /// Whether blocking calls may lend it the caller's slices instead of copies. Such a call cannot
    /// return until its messages and landings are dropped. So the transport must drop each when its
    /// transfer completes, and at once on a failure; [`Inbox`](crate::transport::Inbox) and
    /// `Session` do.
    fn may_borrow(&self) -> bool {
        false
    }

    /// A random number that all the job's ranks share, from which the ids of its groups derive.
    fn job(&self) -> u64 {
        0
    }

    /// Whether it can exchange with `peer`. Only one that is given to
    /// [`reroute`](crate::Group::reroute) may say no.
    fn reaches(&self, _peer: usize) -> bool {
        true
    }

    /// The name of the backend that carries the messages for `peer`.
    fn route(&self, _peer: usize) -> &'static str {
        self.name()
    }

    /// Whether it can move `memory`. By default, host memory only.
    fn carries(&self, memory: &dyn Memory) -> bool {
        memory.host().is_some()
    }

    /// For [`Group::prepare_to_carry`]. Unlike the other methods, it may make blocking calls on
    /// `group`.
    fn prepare_to_carry(&self, _group: &Group, memory: &dyn Memory) -> CommResult<bool> {
        Ok(self.carries(memory))
    }

    /// The lowest rank that is known to run on the host of `peer`. All ranks must answer alike.
    fn host(&self, peer: usize) -> usize {
        peer
    }

    /// Tells every rank, without blocking and outside all streams, that this rank's work was making
    /// progress at `when`. It is called a few times in each [deadline](crate::Limits::deadline).
    /// Without it, a wait ends at the deadline however busy the awaited rank is.
    fn announce_progress(&self, _when: Instant) {}

    /// The latest time that `peer` has [announced](Self::announce_progress), on this rank's clock.
    fn last_progress(&self, _peer: usize) -> Option<Instant> {
        None
    }
}
