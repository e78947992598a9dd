//! Forming a job over a backend that is chosen at run time.

#[cfg_attr(not(feature = "tcp"), path = "no_processes.rs")]
mod processes;

use std::{
    fmt, marker::PhantomData, net::TcpListener, num::NonZero, sync::Arc, thread, time::Duration,
};

use comm_core::{Communicator, Group, Limits};

use super::rank::Rank;
use crate::device::cpu::{Cpu, Kernels};
use crate::{
    error::{Error, Result, require},
    plan::CHUNK_BYTES,
};

/// How ranks reach each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The fastest that is compiled in and can serve the job. One rank alone needs none. Processes
    /// use shared memory within a host, where they can, and TCP between hosts, and start NCCL at
    /// their first call on CUDA tensors.
    #[default]
    Auto,
    /// Threads of one process. Needs the Cargo feature `shm`.
    Threads,
    /// Shared memory, between processes on one Linux host. Needs the Cargo features `shm` and `tcp`.
    Shm,
    /// TCP, between processes on one host or many. Needs the Cargo feature `tcp`.
    Tcp,
    /// NCCL for GPU memory, over what `Auto` chooses for host memory. Needs the Cargo feature `nccl`.
    Nccl,
}

impl Backend {
    /// Whether this build has it.
    pub fn check(self) -> Result<()> {
        let (name, feature) = match self {
            Self::Threads if !cfg!(feature = "shm") => ("threads", "shm"),
            Self::Shm if !cfg!(feature = "shm") => ("shm", "shm"),
            Self::Shm if !cfg!(feature = "tcp") => ("shm", "tcp"),
            Self::Nccl if !cfg!(feature = "nccl") => ("nccl", "nccl"),
            Self::Tcp if !cfg!(feature = "tcp") => ("tcp", "tcp"),
            _ => return Ok(()),
        };
        Err(Error::Unsupported(format!(
            "the {name} backend is not compiled in: enable the Cargo feature `{feature}` of \
             ring-attention"
        )))
    }
}

/// Settings for a rank of a job, and the ways to form one.
///
/// It builds a [`Rank`], or the type `T` that a front wraps one in.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder<T = Rank> {
    settings: Settings,
    built: PhantomData<fn() -> T>,
}

impl<T> Default for Builder<T> {
    fn default() -> Self {
        Self { settings: Settings::default(), built: PhantomData }
    }
}

impl Rank {
    /// The settings, and the ways to form a job.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

#[derive(Clone, Debug, Default)]
struct Settings {
    backend: Backend,
    threads: Option<usize>,
    f32_products: bool,
    timeout: Option<Duration>,
    limits: Limits,
    seed: Option<u64>,
    secret: Option<Secret>,
    source: Source,
}

#[derive(Clone)]
#[cfg_attr(not(feature = "tcp"), expect(dead_code, reason = "only the tcp backend reads it"))]
struct Secret(Vec<u8>);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("hidden")
    }
}

/// Where the other ranks come from.
#[derive(Clone, Debug, Default)]
#[cfg_attr(not(feature = "tcp"), expect(dead_code, reason = "only the tcp backend reads them"))]
enum Source {
    #[default]
    Environment,
    Peers(Vec<String>, usize),
    Host(Arc<TcpListener>, usize),
    Join {
        root: String,
        rank: usize,
        ranks: usize,
    },
    Group(Group),
}

impl<T: From<Rank>> Builder<T> {
    /// The backend. The default is [`Backend::Auto`].
    pub fn backend(mut self, backend: Backend) -> Self {
        self.settings.backend = backend;
        self
    }

    /// Compute threads per rank, from 1 to 4,096. They never change a result's bits. The default is
    /// the cores that this process may use, shared among the ranks on its host.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = Some(threads);
        self
    }

    /// Keeps the CPU's products in f32 for bf16 inputs too. By default they run on AMX or AVX512-BF16
    /// where that is faster, which rounds the attention weights to bf16, as FlashAttention does.
    pub fn f32_products(mut self, is_on: bool) -> Self {
        self.settings.f32_products = is_on;
        self
    }

    /// The longest wait for processes to form the job, or for one that shows no sign of life. The
    /// default is 60 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Some(timeout);
        self
    }

    /// The backend's bounds, among them the deadline for ranks that wait on each other.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.settings.limits = limits;
        self
    }

    /// Where the seeds for dropout start, the same on every rank. By default each job draws its
    /// own. [`Rank::seed`] tells where they have got to.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = Some(seed);
        self
    }

    /// What the processes of a job must all know, and what keys the encryption of their links. The
    /// default is the variable `COMM_SECRET`, or else the user's key file.
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.settings.secret = Some(Secret(secret.as_ref().to_vec()));
        self
    }

    /// Joins as `rank`, given one `host:port` for each rank.
    pub fn peers(mut self, addresses: Vec<String>, rank: usize) -> Self {
        self.settings.source = Source::Peers(addresses, rank);
        self
    }

    /// Is rank 0 of so many `ranks`, on a listener that is already bound. For a program that starts
    /// the other ranks itself, and gives them its address to [`join`](Self::join), or as `MASTER_ADDR`
    /// and `MASTER_PORT`.
    pub fn host(mut self, listener: TcpListener, ranks: usize) -> Self {
        self.settings.source = Source::Host(Arc::new(listener), ranks);
        self
    }

    /// Joins as `rank` of so many `ranks`, given only the `host:port` of the one that is the
    /// [`host`](Self::host).
    pub fn join(mut self, root: impl Into<String>, rank: usize, ranks: usize) -> Self {
        self.settings.source = Source::Join { root: root.into(), rank, ranks };
        self
    }

    /// Runs over a group or subgroup that is already formed, on any backend, whose own timeout and limits hold.
    pub fn communicator(mut self, comm: &dyn Communicator) -> Self {
        self.settings.source = Source::Group(comm.group().clone());
        self
    }

    /// This process's rank. Without peers or a communicator, it joins the job of the launcher that
    /// started it, such as torchrun, mpirun or srun, or else runs alone. Hosts that share no home
    /// folder need the same [secret](Self::secret).
    pub fn build(self) -> Result<T> {
        self.settings.build().map(T::from)
    }

    /// All the ranks of a new job within this process, in order. Move each into a thread of its own.
    pub fn build_local(self, ranks: usize) -> Result<Vec<T>> {
        Ok(self.settings.build_local(ranks)?.into_iter().map(T::from).collect())
    }
}

impl Settings {
    fn build(self) -> Result<Rank> {
        self.check()?;
        let group = match &self.source {
            Source::Group(group) => group.clone(),
            _ => match processes::join(&self)? {
                Some(group) => group,
                None => self.local_groups(1)?.remove(0),
            },
        };
        self.finish(group)
    }

    fn build_local(self, ranks: usize) -> Result<Vec<Rank>> {
        self.check()?;
        require!(
            matches!(self.source, Source::Environment),
            "build_local forms a job of its own, and takes no peers and no communicator"
        );
        self.local_groups(ranks)?.into_iter().map(|group| self.finish(group)).collect()
    }

    fn check(&self) -> Result<()> {
        self.threads.into_iter().try_for_each(Cpu::check_threads)?;
        self.backend.check()
    }

    /// Checks that the backend can join ranks in other processes.
    fn check_processes(&self) -> Result<()> {
        require!(
            self.backend != Backend::Threads,
            "the threads backend cannot join a job of several processes: use auto"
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

    fn finish(&self, group: Group) -> Result<Rank> {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = self.threads.unwrap_or((cores / group.ranks_on_host()).max(1));
        tracing::debug!(?group, threads, "joined");
        Rank::new(
            group,
            Cpu::new(Kernels::new(self.f32_products), threads)?,
            CHUNK_BYTES,
            self.seed,
        )
    }
}
