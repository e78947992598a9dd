//! The control messages. Their encoding is part of the wire format: a change needs a new version.

use std::{net::SocketAddr, time::Duration};

use comm_core::CommError;
use serde::{Deserialize, Serialize};

/// The largest payload that is sent without being asked for.
pub(crate) const EAGER: usize = 256 << 10;
/// Bytes that a sender may have sent unasked, before the receiver has found room for them.
pub(crate) const WINDOW: usize = 2 << 20;

/// The share of the window that a payload takes. The header counts, so empty ones are bounded too.
pub(crate) fn window_cost(bytes: usize) -> usize {
    bytes.saturating_add(64)
}

/// What every rank learns when the job forms.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// A random number, which tells this job from another that once had the same ports.
    pub(crate) job: u64,
    pub(crate) addresses: Vec<SocketAddr>,
    /// The shortest timeout of any rank, which sets the pace of everyone's heartbeats.
    pub(crate) timeout: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    /// Opens a connection to rank 0 while the job forms.
    Join {
        rank: usize,
        world_size: usize,
        address: SocketAddr,
        timeout: Duration,
    },
    /// Rank 0 still waits for these ranks.
    Missing(Vec<usize>),
    Formed(Roster),

    /// Opens a link: for data from the dialler, or else for liveness.
    Hello {
        job: u64,
        rank: usize,
        data: bool,
    },
    Welcome,
    /// Turns a connection away, with the reason.
    Refused(String),

    Heartbeat,
    /// These ranks have left, and everything that they sent has arrived.
    Left(Vec<usize>),
    Abort(CommError),

    /// Asks for the payload of an offer. Messages are numbered from 0 on each link.
    Fetch(u64),
    /// Returns bytes to the sender's window.
    Credit(usize),
    /// No more data follows. The receiver answers by closing the link.
    End,
}
