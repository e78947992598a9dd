//! Forming a job over a backend that is chosen at run time.

use std::{num::NonZero, thread, time::Duration};

use comm_core::{Communicator, Group, Limits};

use crate::{
    Error, Result, RingAttention, error::require, executor::PIECE_BYTES, kernel::cpu::Isa,
};

const MAX_THREADS: usize = 4096;

/// How ranks reach each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The fastest that is compiled in and can serve the job. One rank alone needs none.
    #[default]
    Auto,
    /// Threads of one process. Needs the Cargo feature `shm`.
    Threads,
    /// TCP, between processes on one host or many. Needs the Cargo feature `tcp`.
    Tcp,
}

impl Backend {
    /// Whether this build has it.
    pub fn check(self) -> Result<()> {
        let (name, feature) = match self {
            Self::Threads if !cfg!(feature = "shm") => ("threads", "shm"),
            Self::Tcp if !cfg!(feature = "tcp") => ("tcp", "tcp"),
            _ => return Ok(()),
        };
        Err(Error::Unsupported(format!(
            "the {name} backend is not compiled in: enable the Cargo feature `{feature}` of \
             ring-attention"
        )))
    }
}

/// Settings for a [`RingAttention`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    backend: Backend,
    threads: Option<usize>,
    timeout: Option<Duration>,
    limits: Limits,
    seed: u64,
    source: Source,
}

/// Where the other ranks come from.
#[derive(Clone, Debug, Default)]
enum Source {
    #[default]
    Environment,
    Peers(Vec<String>, usize),
    Group(Group),
}

impl Builder {
    /// The backend. The default is [`Backend::Auto`].
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = backend;
        self
    }

    /// Compute threads per rank, from 1 to 4,096. They never change a result's bits. The default is
    /// the cores that this process may use, shared among the ranks on its host.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// The longest wait for processes to form the job, or for one that shows no sign of life. The
    /// default is 60 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The backend's bounds, among them the deadline for ranks that wait on each other.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Where the seeds for dropout start, the same on every rank. The default is 0, so give each
    /// data-parallel replica, and each resumed run, its own.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Joins as `rank`, given one `host:port` for each rank.
    pub fn peers(mut self, addresses: Vec<String>, rank: usize) -> Self {
        self.source = Source::Peers(addresses, rank);
        self
    }

    /// Runs over a group that is already formed, on any backend, whose own timeout and limits hold.
    pub fn communicator(mut self, comm: &dyn Communicator) -> Self {
        self.source = Source::Group(comm.group().clone());
        self
    }

    /// This process's rank. Without peers or a communicator, it joins the job that `RANK`,
    /// `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` describe, or else runs alone.
    pub fn build(self) -> Result<RingAttention> {
        self.check()?;
        let group = match &self.source {
            Source::Group(group) => group.clone(),
            Source::Peers(addresses, rank) => {
                self.check_processes()?;
                processes::connect(&self, addresses, *rank)?
            }
            Source::Environment => match processes::join(&self)? {
                Some(group) => group,
                None => self.local_groups(1)?.remove(0),
            },
        };
        self.finish(group)
    }

    /// All the ranks of a new job within this process, in order. Move each into a thread of its own.
    pub fn build_local(self, ranks: usize) -> Result<Vec<RingAttention>> {
        self.check()?;
        require!(
            matches!(self.source, Source::Environment),
            "build_local forms a job of its own, and takes no peers and no communicator"
        );
        self.local_groups(ranks)?.into_iter().map(|group| self.finish(group)).collect()
    }

    fn check(&self) -> Result<()> {
        let threads = self.threads.unwrap_or(1);
        require!(
            (1..=MAX_THREADS).contains(&threads),
            "threads is {threads}, not 1 to {MAX_THREADS}"
        );
        self.backend.check()
    }

    /// Checks that the backend can join ranks in other processes.
    fn check_processes(&self) -> Result<()> {
        require!(
            self.backend != Backend::Threads,
            "the threads backend cannot join a job of several processes: use tcp or auto"
        );
        Backend::Tcp.check()
    }

    fn local_groups(&self, ranks: usize) -> Result<Vec<Group>> {
        require!(ranks > 0, "a job needs at least one rank");
        match self.backend {
            #[cfg(feature = "shm")]
            Backend::Auto | Backend::Threads => {
                let comms =
                    comm_shm::SharedMemoryGroup::with_limits(ranks, self.limits)?.into_comms();
                Ok(comms.iter().map(|comm| comm.group().clone()).collect())
            }
            #[cfg(not(feature = "shm"))]
            Backend::Auto if ranks == 1 => Ok(vec![Group::solo()]),
            _ => processes::loopback(self, ranks),
        }
    }

    fn finish(&self, group: Group) -> Result<RingAttention> {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = self.threads.unwrap_or((cores / group.ranks_on_host()).max(1));
        tracing::debug!(?group, threads, "joined");
        RingAttention::new(group, Isa::best(), threads, PIECE_BYTES, self.seed)
    }
}

#[cfg(feature = "tcp")]
mod processes {
    use comm_tcp::{Launch, TcpBuilder, TcpComm};

    use super::*;

    fn tcp(builder: &Builder) -> TcpBuilder {
        builder
            .timeout
            .into_iter()
            .fold(TcpComm::builder().limits(builder.limits), TcpBuilder::timeout)
    }

    pub(super) fn connect(builder: &Builder, addresses: &[String], rank: usize) -> Result<Group> {
        Ok(tcp(builder).connect(addresses, rank)?.group().clone())
    }

    pub(super) fn join(builder: &Builder) -> Result<Option<Group>> {
        let Some(launch) = Launch::from_environment()? else { return Ok(None) };
        builder.check_processes()?;
        Ok(Some(tcp(builder).join(&launch)?.group().clone()))
    }

    pub(super) fn loopback(builder: &Builder, ranks: usize) -> Result<Vec<Group>> {
        Ok(tcp(builder).loopback(ranks)?.iter().map(|comm| comm.group().clone()).collect())
    }
}

#[cfg(not(feature = "tcp"))]
mod processes {
    use super::*;

    fn unavailable<T>() -> Result<T> {
        let text = "several ranks need a backend: enable the Cargo feature `tcp` of ring-attention, \
                    or `shm` for threads";
        Err(Error::Unsupported(text.into()))
    }

    pub(super) fn connect(_: &Builder, _: &[String], _: usize) -> Result<Group> {
        unavailable()
    }

    pub(super) fn join(builder: &Builder) -> Result<Option<Group>> {
        // Each of a launcher's processes would otherwise do the whole job, as rank 0.
        let size = std::env::var("WORLD_SIZE").ok().and_then(|size| size.trim().parse().ok());
        if size.is_some_and(|size: usize| size > 1) {
            builder.check_processes()?;
        }
        Ok(None)
    }

    pub(super) fn loopback(_: &Builder, _: usize) -> Result<Vec<Group>> {
        unavailable()
    }
}
