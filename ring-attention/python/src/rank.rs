//! A rank, and how a call on it runs: with the GIL released, Ctrl-C heard, and no panic let out.

use std::{
    cell::Cell,
    mem,
    panic::{self, AssertUnwindSafe},
    process,
    sync::{Mutex, PoisonError},
};

use pyo3::{exceptions::PyRuntimeError, prelude::*};
use ring_attention_engine::{
    self as engine, Cpu, Error, Result,
    comm_core::{Communicator, interruptible},
};

use crate::{
    attention::Attention,
    collectives,
    errors::{CommError, raise},
    joining::{self, Listener, Settings},
    sequence::Sequence,
};

thread_local! {
    /// What a signal's handler raised during this thread's call.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
    /// Whether this thread is in a call. A signal's handler runs within one, and could start another.
    static IN_CALL: Cell<bool> = const { Cell::new(false) };
}

fn check_signals() -> Option<String> {
    let error = Python::try_attach(|py| py.check_signals().err())??;
    RAISED.set(Some(error));
    Some("it was interrupted".into())
}

#[pyclass(frozen, module = "ring_attention._native")]
pub(crate) struct Rank {
    inner: engine::Rank,
    /// The child of a fork has a copy of this rank, but none of its threads or sockets.
    process: u32,
    cpu: Mutex<Cpu>,
    #[cfg(feature = "cuda")]
    deterministic: bool,
}

impl Rank {
    fn new(inner: engine::Rank, _settings: &Settings) -> Self {
        Self {
            cpu: inner.cpu().clone().into(),
            inner,
            process: process::id(),
            #[cfg(feature = "cuda")]
            deterministic: _settings.deterministic,
        }
    }

    /// Makes a collective call. If this rank's `arguments` are invalid, the others hear of it.
    pub(crate) fn run<A: Send, T: Send>(
        &self,
        py: Python,
        arguments: Result<A>,
        work: impl FnOnce(&engine::Rank, &mut A) -> Result<T> + Send,
    ) -> PyResult<T> {
        if self.process != process::id() {
            let text = "a forked process, such as a loader's worker, cannot communicate on its parent's ring";
            return Err(CommError::new_err(text));
        }
        if IN_CALL.replace(true) {
            return Err(CommError::new_err("a signal's handler cannot use a ring during a call"));
        }
        // They are dropped here, where the GIL is held, so that tensors are freed at once.
        let mut arguments = arguments;
        let call = AssertUnwindSafe(|| {
            let _guard = self.inner.guard();
            interruptible(check_signals, || match &mut arguments {
                Ok(arguments) => work(&self.inner, arguments),
                Err(error) => Err(self.inner.refuse(error.clone())),
            })
        });
        let outcome = py.detach(|| panic::catch_unwind(call));
        IN_CALL.set(false);
        let logged = crate::warnings::log(py);
        match (RAISED.take(), outcome) {
            (Some(raised), _) => Err(raised),
            (None, Ok(outcome)) => {
                outcome.map_err(raise).and_then(|result| logged.map(|()| result))
            }
            (None, Err(_)) => {
                Err(PyRuntimeError::new_err("a bug in ring-attention has ended the ring"))
            }
        }
    }

    /// So many compute threads. They are kept until another number is asked for.
    pub(crate) fn cpu(&self, threads: usize) -> Result<Cpu> {
        let mut cpu = self.cpu.lock().unwrap_or_else(PoisonError::into_inner);
        if cpu.threads() != threads {
            *cpu = cpu.with_threads(threads).map_err(|error| self.inner.refuse(error))?;
        }
        Ok(cpu.clone())
    }

    /// The GPU of PyTorch's `stream`. The first may start NCCL.
    #[cfg(feature = "cuda")]
    pub(crate) fn cuda(&self, stream: crate::cuda::Stream) -> Result<engine::Cuda> {
        let cuda = stream.device(&self.inner).map_err(|error| self.inner.refuse(error))?;
        Ok(if self.deterministic { cuda } else { cuda.with_deterministic(false) })
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        // Leaving would speak for the parent in the memory that they share, and wait for its threads.
        if self.process != process::id() {
            mem::forget(self.inner.clone());
            mem::forget(self.cpu.get_mut().unwrap_or_else(PoisonError::into_inner).clone());
        }
    }
}

#[pymethods]
impl Rank {
    /// A rank of the launcher's job, or else one alone.
    #[staticmethod]
    fn launched(py: Python, settings: Settings) -> PyResult<Self> {
        joining::build(py, settings.builder()?).map(|rank| Self::new(rank, &settings))
    }

    #[staticmethod]
    fn alone(py: Python, settings: Settings) -> PyResult<Self> {
        let builder = settings.builder()?;
        py.detach(|| builder.build_local(1))
            .map(|mut all| Self::new(all.remove(0), &settings))
            .map_err(raise)
    }

    #[staticmethod]
    fn host(
        py: Python,
        settings: Settings,
        secret: &[u8],
        listener: &Listener,
        ranks: usize,
    ) -> PyResult<Self> {
        let builder = settings.builder()?.secret(secret).host(listener.take()?, ranks);
        joining::build(py, builder).map(|rank| Self::new(rank, &settings))
    }

    #[staticmethod]
    fn join(
        py: Python,
        settings: Settings,
        secret: &[u8],
        root: &str,
        rank: usize,
        ranks: usize,
    ) -> PyResult<Self> {
        joining::build(py, settings.builder()?.secret(secret).join(root, rank, ranks))
            .map(|rank| Self::new(rank, &settings))
    }

    #[getter]
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    #[getter]
    fn world_size(&self) -> usize {
        self.inner.world_size()
    }

    #[getter]
    fn backend(&self) -> &'static str {
        self.inner.group().backend()
    }

    /// The pairs computed, the bytes sent, and the seconds of computing and of waiting.
    fn stats(&self) -> (u64, u64, f64, f64) {
        let stats = self.inner.stats();
        (stats.pairs, stats.bytes_sent, stats.compute.as_secs_f64(), stats.wait.as_secs_f64())
    }

    fn prepare(this: Bound<Self>, sequence: &Sequence) -> PyResult<Attention> {
        let rank = &this.get().inner;
        let inner = this.py().detach(|| rank.prepare(sequence.0.clone())).map_err(raise)?;
        Ok(Attention { inner, rank: this.unbind() })
    }

    /// Takes part in a call that the other ranks may be making, and raises a `ValueError`.
    fn refuse(&self, py: Python, text: String) -> PyResult<()> {
        self.run::<(), ()>(py, Err(Error::InvalidInput(text)), |_, _| Ok(()))
    }

    /// Returns once all ranks have said the same.
    fn agree(&self, py: Python, intent: &str) -> PyResult<()> {
        self.run(py, Ok(()), |rank, ()| rank.collective(Ok(intent), |_, _| Ok(())))
    }

    fn all_gather(&self, py: Python, intent: &str, data: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        self.run(py, Ok(()), |rank, ()| collectives::all_gather(rank, intent, data))
    }

    fn all_reduce(
        &self,
        py: Python,
        intent: &str,
        tensors: Vec<Bound<PyAny>>,
        mean: bool,
    ) -> PyResult<()> {
        self.run(py, collectives::lend(&tensors), |rank, tensors| {
            collectives::all_reduce(rank, intent, tensors, mean)
        })
    }

    /// Gives every rank the values of rank 0.
    fn broadcast(&self, py: Python, intent: &str, tensors: Vec<Bound<PyAny>>) -> PyResult<()> {
        self.run(py, collectives::lend(&tensors), |rank, tensors| {
            collectives::broadcast(rank, intent, tensors)
        })
    }

    fn abort(&self, py: Python, reason: &str) {
        if self.process == process::id() {
            py.detach(|| self.inner.abort(reason));
        }
    }

    /// A failure has been raised by the call that it cut short, so it is not raised again.
    fn close(&self, py: Python) {
        if self.process == process::id() {
            py.detach(|| self.inner.close().ok());
        }
    }
}
