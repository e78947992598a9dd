//! The control messages. Their encoding is part of the wire format: a change needs a new version.

use std::{net::SocketAddr, time::Duration};

use comm_core::CommError;
use serde::{Deserialize, Serialize};

/// What every rank learns when the job forms.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// A random number, which tells this job from another that once had the same ports.
    pub(crate) job: u64,
    /// Where each rank listens. An unspecified address is the one by which rank 0 was reached.
    pub(crate) addresses: Vec<SocketAddr>,
    /// For each rank, the lowest rank on its host.
    pub(crate) hosts: Vec<usize>,
    /// The shortest timeout of any rank, which sets the pace of everyone's heartbeats.
    pub(crate) timeout: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    /// Opens a connection to rank 0 while the job forms. The ticket names the launch.
    Join {
        ticket: u64,
        rank: usize,
        world_size: usize,
        address: SocketAddr,
        timeout: Duration,
    },
    /// Rank 0 still waits for these ranks.
    Missing(Vec<usize>),
    Formed(Roster),

    /// Opens a link: for data, or else for liveness.
    Hello {
        job: u64,
        rank: usize,
        data: bool,
    },
    Welcome,
    /// Turns a link for data away, because one is being dialled in the other direction.
    Crossed,
    /// Turns a connection away, with the reason.
    Refused(String),

    Heartbeat,
    /// These ranks have left, and everything that they sent has arrived.
    Left(Vec<usize>),
    Abort(CommError),
    /// No more data follows. The peer answers by closing the link.
    End,
}
