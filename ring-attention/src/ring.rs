use std::{
    fmt,
    sync::{Arc, Mutex, PoisonError, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use comm_core::{Communicator, Group};

use crate::{
    Attention, Builder, Error, Rates, Result, Sequence,
    autodiff::Tape,
    cost::Cluster,
    executor::{Counters, Link},
    kernel::cpu::{Cpu, Isa},
    processor::Reserves,
    seeds::Seeds,
    split::Split,
};

/// One rank of a job: its link to the others, and its compute threads.
///
/// It is also a [`Communicator`], for barriers, collectives and messages of your own, which never
/// mix with those of attention.
#[derive(Clone)]
pub struct RingAttention {
    group: Group,
    pub(crate) ring: Arc<Ring>,
    pub(crate) cluster: Cluster,
    kernel: &'static str,
    threads: usize,
}

/// What a rank has done since it was built. It can be read during a call, to show progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Visible query-key pairs computed, over all heads, in forward and backward passes.
    pub pairs: u64,
    /// Bytes of tensors that attention has sent.
    pub bytes_sent: u64,
    /// Time spent waiting for other ranks, within calls.
    pub wait: Duration,
}

pub(crate) struct Ring {
    /// Attention's own stream of messages.
    pub(crate) group: Group,
    pub(crate) counters: Counters,
    pub(crate) piece_bytes: usize,
    pub(crate) seeds: Seeds,
    pub(crate) tape: Tape,
    pub(crate) workspace: Mutex<Workspace>,
}

pub(crate) struct Workspace {
    pub(crate) cpu: Cpu,
    pub(crate) reserves: Reserves,
}

impl RingAttention {
    /// The settings, and the ways to form a job.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(
        group: Group,
        isa: Isa,
        threads: usize,
        piece_bytes: usize,
        seed: Option<u64>,
    ) -> Result<Self> {
        let workspace =
            Mutex::new(Workspace { cpu: Cpu::new(isa, threads)?, reserves: Reserves::default() });
        let ring = Ring {
            group: group.duplicate(),
            counters: Counters::default(),
            piece_bytes,
            seeds: Seeds::new(seed),
            tape: Tape::default(),
            workspace,
        };
        let cluster = Cluster::new(&group.hosts(), None)?;
        Ok(Self { group, ring: Arc::new(ring), cluster, kernel: isa.name(), threads })
    }

    /// Makes `Auto` choose for ranks and links of these speeds, in place of those of each call's device.
    /// Every rank must be given the same.
    pub fn with_rates(self, rates: Rates) -> Result<Self> {
        Ok(Self { cluster: Cluster::new(&self.group.hosts(), Some(rates))?, ..self })
    }

    /// Plans this rank's part of attention over `sequence`. It sends nothing, and is cheap enough to
    /// call for each batch.
    pub fn prepare(&self, sequence: Sequence) -> Result<Attention> {
        let split = Arc::new(Split::new(sequence, &self.cluster, self.rank())?);
        Ok(Attention { ring: self.ring.clone(), split, step: None })
    }

    /// The instruction set of the CPU's kernel: `avx512`, `avx2`, `neon` or `scalar`.
    pub fn kernel(&self) -> &'static str {
        self.kernel
    }

    /// This rank's compute threads.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// What this rank has done so far.
    pub fn stats(&self) -> Stats {
        let Counters { pairs, bytes_sent, wait_nanos } = &self.ring.counters;
        let wait = Duration::from_nanos(wait_nanos.load(Relaxed));
        Stats { pairs: pairs.load(Relaxed), bytes_sent: bytes_sent.load(Relaxed), wait }
    }
}

impl Communicator for RingAttention {
    fn group(&self) -> &Group {
        &self.group
    }
}

impl fmt::Debug for RingAttention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RingAttention({:?}, {} × {})", self.group, self.threads, self.kernel)
    }
}

impl Ring {
    pub(crate) fn link(&self) -> Link<'_> {
        Link { group: &self.group, counters: &self.counters }
    }

    /// Ends the job if a panic unwinds past it. The caller may catch the panic and live on, but the
    /// other ranks would wait for the rest of the collective call that it cut short.
    pub(crate) fn guard(&self) -> PanicGuard<'_> {
        PanicGuard((!thread::panicking()).then_some(&self.group))
    }

    /// Makes a collective call, once all ranks agree on its text.
    ///
    /// No rank is left waiting for one that has dropped out. One whose input is invalid still takes
    /// part in the agreement, so the job survives only if all refuse the call. Any other failure, before
    /// the agreement or after it, ends the job and tells the others why.
    pub(crate) fn together<C: fmt::Display, T>(
        &self,
        call: Result<C>,
        work: impl FnOnce(C, &mut Workspace) -> Result<T>,
    ) -> Result<T> {
        let _guard = self.guard();
        let mut workspace = self.workspace.lock().unwrap_or_else(PoisonError::into_inner);
        let end = |error: &Error| self.group.abort(&error.to_string());
        let intent = match &call {
            Ok(call) => call.to_string(),
            Err(Error::InvalidInput(_) | Error::Unsupported(_)) => {
                "a call with invalid input".into()
            }
            Err(error) => return Err(error.clone()).inspect_err(end),
        };
        let agreed = self.counters.waiting(|| self.group.agree(&intent));
        let call = call?;
        agreed?;
        work(call, &mut workspace).inspect_err(end)
    }

    /// Takes this rank's part in a call that it must refuse.
    pub(crate) fn refuse(&self, error: Error) -> Error {
        self.together::<&str, ()>(Err(error.clone()), |_, _| Ok(())).err().unwrap_or(error)
    }
}

/// It has no group if it was made by a destructor, while the thread was already unwinding.
pub(crate) struct PanicGuard<'a>(Option<&'a Group>);

impl Drop for PanicGuard<'_> {
    fn drop(&mut self) {
        if let Some(group) = self.0.filter(|_| thread::panicking()) {
            group.abort("it panicked");
        }
    }
}
