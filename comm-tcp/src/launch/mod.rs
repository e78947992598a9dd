//! Launchers: what each says about the job, and how its ranks find rank 0.

mod board;
#[cfg(unix)]
mod pmi;
mod slurm;
mod store;
mod variables;

use std::{fmt, io, time::Duration};

use board::Board;
use comm_core::{CommError, CommResult};

/// A process's place in a job, and where that job meets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// This process's rank.
    pub rank: usize,
    /// How many ranks there are.
    pub world_size: usize,
    /// What started it: `torchrun`, `Open MPI`, `MPICH`, `Slurm`, `Kubernetes` or `plain variables`.
    pub launcher: &'static str,
    pub(crate) meeting: Meeting,
    /// Whether all ranks are on one host, if the launcher says.
    pub(crate) one_host: Option<bool>,
}

impl Launch {
    /// Rank `rank` of `world_size`, with rank 0 at the `host:port` of `root`.
    pub fn new(rank: usize, world_size: usize, root: impl Into<String>) -> Self {
        Self {
            rank,
            world_size,
            launcher: variables::PLAIN,
            meeting: Meeting::at(root),
            one_host: None,
        }
    }

    /// Reads the variables of the innermost launcher, or gives `None` if the process runs alone.
    ///
    /// | Launcher | Needs from the user |
    /// | --- | --- |
    /// | torchrun, MPICH's mpiexec, Slurm's srun | nothing |
    /// | Open MPI's mpirun | on several hosts, `MASTER_ADDR` and `MASTER_PORT` |
    /// | a Kubernetes indexed job | `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` |
    /// | any other | `RANK` and those three |
    pub fn from_environment() -> CommResult<Option<Self>> {
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        variables::read(&variable).map_err(CommError::InvalidConfig)
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, world_size, launcher, meeting, .. } = self;
        write!(f, "{launcher}: rank {rank} of {world_size}, with rank 0 at {meeting}")
    }
}

/// Where rank 0 is. A ticket tells its launch from another that has, or had, the same port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Meeting {
    At {
        address: String,
        ticket: u64,
    },
    /// It takes any free port on this host, and posts `ticket@host:port` on the board.
    Posted {
        board: Board,
        host: String,
    },
}

/// The latest word of rank 0's ticket and address.
type Notices<'a> = Box<dyn FnMut() -> io::Result<Option<(u64, String)>> + 'a>;

impl Meeting {
    pub(crate) fn at(address: impl Into<String>) -> Self {
        Self::At { address: address.into(), ticket: 0 }
    }

    pub(crate) fn notices(&self, timeout: Duration) -> io::Result<Notices<'_>> {
        let mut board = match self {
            Self::At { address, ticket } => {
                return Ok(Box::new(|| Ok(Some((*ticket, address.clone())))));
            }
            Self::Posted { board, .. } => board.open(timeout)?,
        };
        let parse = |notice: String| {
            let (ticket, address) = notice.split_once('@')?;
            Some((ticket.parse().ok()?, address.to_owned()))
        };
        Ok(Box::new(move || Ok(board.read()?.and_then(parse))))
    }
}

impl fmt::Display for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::At { address, .. } => f.write_str(address),
            Self::Posted { board, .. } => board.fmt(f),
        }
    }
}
