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

use crate::{address::cannot_reach, open_files};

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
    /// Whether the launcher says that all ranks are on one host.
    pub(crate) one_host: bool,
    /// The variables by which the launcher tells this job from others, with their values.
    pub(crate) job: Option<String>,
}

impl Launch {
    /// Rank `rank` of `world_size`, with rank 0 at the `host:port` of `root`.
    pub fn new(rank: usize, world_size: usize, root: impl Into<String>) -> Self {
        Self {
            rank,
            world_size,
            launcher: variables::PLAIN,
            meeting: Meeting::At(root.into()),
            one_host: false,
            job: None,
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

    /// Whether the job meets at this process.
    pub(crate) fn convenes(&self) -> bool {
        match self.meeting {
            Meeting::FirstTask { is_here, .. } => is_here,
            Meeting::At(_) | Meeting::Posted { .. } => self.rank == 0,
        }
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, world_size, launcher, meeting, .. } = self;
        write!(f, "{launcher}: rank {rank} of {world_size}, with rank 0 at {meeting}")
    }
}

/// Where the job meets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Meeting {
    /// At rank 0, which has this address.
    At(String),
    /// At the first task on the host of this address, whatever its rank.
    FirstTask { address: String, is_here: bool },
    /// At rank 0, which takes any free port on this host, and posts `number@host:port` on the board.
    Posted { board: Board, host: String },
}

/// The latest word of where the job meets.
pub(crate) struct Notice {
    pub(crate) address: String,
    /// A random number that tells this launch from an earlier one on the same board, or 0.
    pub(crate) drawn: u64,
}

type Notices<'a> = Box<dyn FnMut() -> io::Result<Option<Notice>> + 'a>;

impl Meeting {
    pub(crate) fn notices(&self, timeout: Duration) -> io::Result<Notices<'_>> {
        let mut board = match self {
            Self::At(address) | Self::FirstTask { address, .. } => {
                return Ok(Box::new(|| Ok(Some(Notice { address: address.clone(), drawn: 0 }))));
            }
            Self::Posted { board, .. } => board.open(timeout)?,
        };
        let parse = |notice: String| {
            let (drawn, address) = notice.split_once('@')?;
            Some(Notice { address: address.to_owned(), drawn: drawn.parse().ok()? })
        };
        Ok(Box::new(move || Ok(board.read()?.and_then(parse))))
    }

    /// The error for notices that cannot be read.
    pub(crate) fn lost(&self, mut error: io::Error) -> CommError {
        if matches!(self, Self::Posted { board: Board::Store { .. }, .. })
            && !open_files::are_used_up(&error)
        {
            let text = "torchrun's store ends when a rank on its host fails, whose error says why";
            error = io::Error::new(error.kind(), format!("{error}; {text}"));
        }
        cannot_reach(0, self, error)
    }
}

impl fmt::Display for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::At(address) => f.write_str(address),
            Self::FirstTask { address, .. } => {
                write!(f, "{address} (or in its stead the first task on that host)")
            }
            Self::Posted { board, .. } => board.fmt(f),
        }
    }
}
