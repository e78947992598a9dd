//! Launchers: what each says about the job, and how its ranks find rank 0.

#[cfg(unix)]
mod pmi;
mod slurm;
mod store;
mod tcp_store;
mod variables;

use std::{fmt, io, time::Duration};

use comm_core::{CommError, CommResult};
use store::Store;

use crate::{address::cannot_reach, open_files};

/// A process's place in a job, and where that job meets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// This process's rank.
    pub rank: usize,
    /// How many ranks there are.
    pub world_size: usize,
    /// What started it: `torchrun`, `Open MPI`, `MPICH`, `Slurm`, `Kubernetes` or `plain
    /// variables`.
    pub launcher: &'static str,
    pub(crate) rendezvous: Rendezvous,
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
            rendezvous: Rendezvous::At(root.into()),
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

    /// Whether this process is the rendezvous server, which the others dial.
    pub(crate) fn is_server(&self) -> bool {
        match self.rendezvous {
            Rendezvous::FirstTask { is_here, .. } => is_here,
            Rendezvous::At(_) | Rendezvous::Published { .. } => self.rank == 0,
        }
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, world_size, launcher, rendezvous, .. } = self;
        write!(f, "{launcher}: rank {rank} of {world_size}, with rank 0 at {rendezvous}")
    }
}

/// Where the job meets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Rendezvous {
    /// At rank 0, which has this address.
    At(String),
    /// At the first task on the host of this address, whatever its rank.
    FirstTask { address: String, is_here: bool },
    /// At rank 0, which takes any free port on this host, and publishes `launch_id@host:port` in
    /// the store.
    Published { store: Store, host: String },
}

/// The address of the rendezvous server, as last looked up.
pub(crate) struct ServerAddress {
    pub(crate) address: String,
    /// A random number that tells this launch from an earlier one that used the same store. It is 0
    /// if the address does not come from a store.
    pub(crate) launch_id: u64,
}

type AddressLookup<'a> = Box<dyn FnMut() -> io::Result<Option<ServerAddress>> + 'a>;

impl Rendezvous {
    pub(crate) fn address_lookup(&self, timeout: Duration) -> io::Result<AddressLookup<'_>> {
        let mut store = match self {
            Self::At(address) | Self::FirstTask { address, .. } => {
                return Ok(Box::new(|| {
                    Ok(Some(ServerAddress { address: address.clone(), launch_id: 0 }))
                }));
            }
            Self::Published { store, .. } => store.open(timeout)?,
        };
        let parse = |entry: String| {
            let (launch_id, address) = entry.split_once('@')?;
            Some(ServerAddress { address: address.to_owned(), launch_id: launch_id.parse().ok()? })
        };
        Ok(Box::new(move || Ok(store.get()?.and_then(parse))))
    }

    /// The error for a server address that cannot be looked up.
    pub(crate) fn lookup_failed(&self, mut error: io::Error) -> CommError {
        if matches!(self, Self::Published { store: Store::Torchrun { .. }, .. })
            && !open_files::are_used_up(&error)
        {
            let text = "torchrun's store ends when a rank on its host fails, whose error says why";
            error = io::Error::new(error.kind(), format!("{error}; {text}"));
        }
        cannot_reach(0, self, error)
    }
}

impl fmt::Display for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::At(address) => f.write_str(address),
            Self::FirstTask { address, .. } => {
                write!(f, "{address} (or in its stead the first task on that host)")
            }
            Self::Published { store, .. } => store.fmt(f),
        }
    }
}
