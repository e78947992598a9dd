use std::{
    any::Any,
    fmt,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use comm_core::{Collectives, Communicator, Group, Reduction};

use super::seeds::Seeds;
use crate::device::cpu::Cpu;
use crate::{
    device::Device,
    error::{Error, Result, require},
    exec::{BufferPool, Counters, Link, Stats},
    plan::{Cluster, Rates},
};

/// One rank of a job: its link to the others, and its compute threads. Clones are the same rank.
///
/// It is also a [`Communicator`], for barriers, collectives and messages of your own, which never
/// mix with those of attention.
#[derive(Clone)]
pub struct Rank {
    group: Group,
    pub(super) shared: Arc<Shared>,
    pub(super) cluster: Cluster,
}

pub(super) struct Shared {
    /// Attention's own stream of messages.
    pub(super) group: Group,
    cpu: Cpu,
    /// The least among the ranks, once they have compared theirs.
    bf16_speedup: OnceLock<f64>,
    counters: Counters,
    pub(super) chunk_bytes: usize,
    pub(super) seeds: Seeds,
    /// How many calls have wanted gradients.
    trained_calls: AtomicU64,
    /// Its lock makes a rank's collective calls take turns.
    workspace: Mutex<Workspace>,
}

impl Shared {
    fn new(group: &Group, cpu: Cpu, chunk_bytes: usize, seeds: Seeds) -> Arc<Self> {
        Arc::new(Self {
            group: group.duplicate(),
            cpu,
            bf16_speedup: OnceLock::new(),
            counters: Counters::new(group.rank()),
            chunk_bytes,
            seeds,
            trained_calls: AtomicU64::new(0),
            workspace: Mutex::default(),
        })
    }
}

/// A [`BufferPool`] for each type of device, on the one of that type which was used last.
#[derive(Default)]
struct Workspace(Vec<Box<dyn Any + Send>>);

impl Workspace {
    fn take<D: Device>(&mut self, device: &D) -> Box<BufferPool<D>> {
        let kept = self.0.iter().position(|pool| pool.is::<BufferPool<D>>());
        let kept =
            kept.and_then(|index| self.0.swap_remove(index).downcast::<BufferPool<D>>().ok());
        kept.filter(|pool| pool.device == *device).unwrap_or_else(|| BufferPool::new(device).into())
    }
}

impl Rank {
    pub(crate) fn new(
        group: Group,
        cpu: Cpu,
        chunk_bytes: usize,
        seed: Option<u64>,
    ) -> Result<Self> {
        let shared = Shared::new(&group, cpu, chunk_bytes, Seeds::new(seed));
        Ok(Self { cluster: Cluster::new(&group.hosts(), None)?, group, shared })
    }

    /// Makes `Auto` choose for ranks and links of these speeds, in place of those of each call's device.
    /// Every rank must be given the same.
    pub fn with_rates(self, rates: Rates) -> Result<Self> {
        Ok(Self { cluster: Cluster::new(&self.group.hosts(), Some(rates))?, ..self })
    }

    /// Divides the ranks into so many data-parallel `replicas` of neighbours, and returns this rank as a
    /// member of its own. Each replica attends over its own sequences, and drops other weights than
    /// the rest. It is collective.
    pub fn split_replicas(&self, replicas: usize) -> Result<Self> {
        let ranks = self.world_size();
        let check = || {
            require!(
                replicas > 0 && ranks.is_multiple_of(replicas),
                "{replicas} replicas do not divide the {ranks} ranks"
            );
            Ok(format!("a split into {replicas} replicas"))
        };
        self.collective(check(), |_, job| {
            let (replica, shared) = (self.rank() / (ranks / replicas), &self.shared);
            let group = job.split(replica as u64, 0)?;
            let cluster = self.cluster.with_hosts(&group.hosts())?;
            let shared = Shared::new(
                &group,
                shared.cpu.clone(),
                shared.chunk_bytes,
                shared.seeds.of_replica(replica),
            );
            Ok(Self { group, cluster, shared })
        })
    }

    /// This rank's compute threads, as the device of calls on host memory.
    pub fn cpu(&self) -> &Cpu {
        &self.shared.cpu
    }

    /// What calls on the CPU are planned with, unless rates are [stated](Self::with_rates):
    /// [`Rates::CPU`], with the slowest matrix unit among the ranks. It is collective the first time,
    /// which a call in bf16 may have been.
    pub fn cpu_rates(&self) -> Result<Rates> {
        let known = &self.shared.bf16_speedup;
        let bf16_speedup = match known.get() {
            Some(&least) => least,
            None => self.collective(Ok("its first attention in bf16"), |_, group| {
                let mut least = [self.cpu().bf16_speedup()];
                group.all_reduce(&mut least, Reduction::Min)?;
                Ok(*known.get_or_init(|| least[0].max(1.0)))
            })?,
        };
        Ok(Rates { bf16_speedup, ..Rates::CPU })
    }

    /// A GPU that Vulkan or Metal drives, as the device of calls on its memory. A driver that cannot run
    /// the kernels is refused by name.
    #[cfg(feature = "wgpu")]
    pub fn gpu(&self, device: &cubecl::Device) -> Result<crate::device::cubecl::Gpu> {
        crate::device::cubecl::Gpu::new(device)
    }

    /// The NVIDIA GPU that CUDA numbers so, as the device of calls on its memory. What is missing is
    /// named. The job's first may start NCCL, so all ranks ask for theirs together.
    #[cfg(feature = "cuda-kernels")]
    pub fn cuda(&self, ordinal: usize) -> Result<crate::device::cuda::Cuda> {
        crate::device::cuda::Cuda::new(ordinal, &self.shared.group)
    }

    /// What this rank has done so far.
    pub fn stats(&self) -> Stats {
        self.shared.counters.stats()
    }

    /// The whole state of dropout, to save with a checkpoint. It is the same on every rank, and moves
    /// on with each call that drops weights. It is `None` until one is given or the first is drawn.
    pub fn seed(&self) -> Option<u64> {
        self.shared.seeds.current()
    }

    /// Goes on from a saved [`seed`](Self::seed), as [`Builder::seed`](crate::Builder::seed) does. Every
    /// rank must be given the same.
    pub fn set_seed(&self, seed: u64) {
        self.shared.seeds.set(seed);
    }

    /// Ends the job if a panic unwinds past the guard. The caller may catch the panic and live on, but
    /// the other ranks would wait for the rest of the collective call that it cut short.
    pub fn guard(&self) -> PanicGuard<'_> {
        PanicGuard((!thread::panicking()).then_some(&self.shared.group))
    }

    /// Makes a collective call of your own among those of attention, once all ranks agree on its text.
    /// `work` gets the call and attention's stream of messages. It must not call attention itself.
    ///
    /// No rank is left waiting for one that has dropped out. One whose input is invalid still takes
    /// part in the agreement, so the job survives only if all refuse the call. Any other failure, before
    /// the agreement or after it, ends the job and tells the others why.
    pub fn collective<C: fmt::Display, T>(
        &self,
        call: Result<C>,
        work: impl FnOnce(C, &Group) -> Result<T>,
    ) -> Result<T> {
        self.agreed(call, |call, _| work(call, &self.shared.group))
    }

    /// Takes this rank's part in a collective call that it cannot make, and returns the error to report.
    pub fn refuse(&self, error: Error) -> Error {
        self.agreed::<&str, ()>(Err(error.clone()), |_, _| Ok(())).err().unwrap_or(error)
    }

    /// Runs `wait`, and counts its time in [`Stats::wait`].
    pub fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.shared.counters.waiting(wait)
    }

    /// A [`collective`](Self::collective) call that moves rows on `device`.
    pub(super) fn linked<D: Device, C: fmt::Display, T>(
        &self,
        device: &D,
        call: Result<C>,
        work: impl FnOnce(C, &mut Link<D>) -> Result<T>,
    ) -> Result<T> {
        self.agreed(call, |call, workspace| {
            let (Shared { group, counters, .. }, mut pool) =
                (&*self.shared, workspace.take(device));
            let outcome = work(call, &mut Link::new(device, group, counters, &mut pool));
            if device.keeps_buffers() {
                workspace.0.push(pool);
            }
            outcome
        })
    }

    /// The number of the next call that wants gradients. Ranks compare it in the backward pass.
    pub(super) fn next_trained_call(&self) -> u64 {
        self.shared.trained_calls.fetch_add(1, Relaxed)
    }

    fn agreed<C: fmt::Display, T>(
        &self,
        call: Result<C>,
        work: impl FnOnce(C, &mut Workspace) -> Result<T>,
    ) -> Result<T> {
        let (_guard, group) = (self.guard(), &self.shared.group);
        let mut workspace = self.shared.workspace.lock().unwrap_or_else(PoisonError::into_inner);
        let end = |error: &Error| group.abort(&error.to_string());
        let signature = match &call {
            Ok(_) if group.world_size() == 1 => String::new(),
            Ok(call) => call.to_string(),
            Err(Error::InvalidInput(_) | Error::Unsupported(_)) => {
                "a call with invalid input".into()
            }
            Err(Error::CacheFull { .. }) => "a call that its cache has no room for".into(),
            Err(error) => return Err(error.clone()).inspect_err(end),
        };
        let agreed = self.waiting(|| group.agree(&signature));
        let call = call?;
        agreed?;
        work(call, &mut workspace).inspect_err(end)
    }
}

impl Communicator for Rank {
    fn group(&self) -> &Group {
        &self.group
    }
}

impl fmt::Debug for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rank({:?}, {} × {})", self.group, self.cpu().threads(), self.cpu().kernel())
    }
}

/// See [`Rank::guard`].
// It has no group if it was made by a destructor, while the thread was already unwinding.
#[derive(Debug)]
#[must_use = "it guards only for as long as it is kept"]
pub struct PanicGuard<'a>(Option<&'a Group>);

impl Drop for PanicGuard<'_> {
    fn drop(&mut self) {
        if let Some(group) = self.0.filter(|_| thread::panicking()) {
            group.abort("it panicked");
        }
    }
}
