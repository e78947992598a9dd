//! The control messages. Their encoding is part of the wire format: a change needs a new version.

use std::{net::SocketAddr, time::Duration};

use comm_core::CommError;
use serde::{Deserialize, Serialize};

/// What every rank learns when the job forms.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// A random number, which tells this job from another that once had the same ports.
    pub(crate) job: u64,
    /// Where each rank listens. An unspecified address is the one by which the job was joined.
    pub(crate) addresses: Vec<SocketAddr>,
    /// For each rank, the lowest rank on its host.
    pub(crate) hosts: Vec<usize>,
    /// The shortest timeout of any rank, which sets the pace of everyone's heartbeats.
    pub(crate) timeout: Duration,
}

/// Tells a launch from another that has, or had, the same address and secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LaunchIdentity {
    /// The number that was published with the server's address, or 0.
    pub(crate) launch_id: u64,
    /// What the launcher calls the job.
    pub(crate) job: Option<String>,
}

/// Why a job has not formed yet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MissingRanks {
    /// The rank that is the rendezvous server.
    pub(crate) server: usize,
    pub(crate) missing: Vec<usize>,
    /// Which process the server last refused, and why.
    pub(crate) refusal: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    /// A client's first message to the rendezvous server.
    Join {
        identity: LaunchIdentity,
        rank: usize,
        world_size: usize,
        address: SocketAddr,
        timeout: Duration,
    },
    Missing(MissingRanks),
    Formed(Roster),

    /// Opens a link: for data, or else for liveness.
    Hello {
        job: u64,
        rank: usize,
        data: bool,
    },
    Welcome,
    /// Refuses a link for data, because one is being dialled in the other direction.
    Crossed,
    /// Refuses a connection, with the reason.
    Refused(String),
    /// Refuses a connection whose first message was changed on its way.
    Tampered,

    Heartbeat,
    /// These ranks have left, and everything that they sent has arrived.
    Left(Vec<usize>),
    /// The work of `rank` was making progress so long ago. Its announcements are numbered from 1.
    Progress {
        rank: usize,
        number: u64,
        age: Duration,
    },
    Abort(CommError),
    /// No more data follows. The peer answers by closing the link.
    End,
}
