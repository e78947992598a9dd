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
pub(crate) struct Ticket {
    /// The number that was posted with the address, or 0.
    pub(crate) drawn: u64,
    /// What the launcher calls the job.
    pub(crate) job: Option<String>,
}

/// Why a job has not formed yet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Absence {
    /// The rank at which the job meets.
    pub(crate) host: usize,
    pub(crate) missing: Vec<usize>,
    /// Who was last turned away there, and why.
    pub(crate) refusal: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Control {
    /// Opens a connection to the rank at which the job meets.
    Join {
        ticket: Ticket,
        rank: usize,
        world_size: usize,
        address: SocketAddr,
        timeout: Duration,
    },
    Missing(Absence),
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
    /// Turns a connection away whose first message was changed on its way.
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
