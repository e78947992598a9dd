//! Forming a ring.

use std::{
    net::TcpListener,
    sync::{Mutex, PoisonError},
    thread,
    time::Duration,
};

use pyo3::{
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
};
use ring_attention_engine::{Backend, Builder, Rank, comm_core::Limits};

use crate::errors::raise;

#[derive(FromPyObject)]
pub(crate) struct Settings {
    backend: String,
    timeout: f64,
    deadline: f64,
    f32_products: bool,
    #[cfg(feature = "cuda")]
    pub(crate) deterministic: bool,
}

impl Settings {
    pub(crate) fn builder(&self) -> PyResult<Builder> {
        let backend = match &*self.backend {
            "auto" => Backend::Auto,
            "shm" => Backend::Shm,
            "tcp" => Backend::Tcp,
            "nccl" => Backend::Nccl,
            other => {
                let text =
                    format!("backend is {other:?}, not \"auto\", \"nccl\", \"shm\" or \"tcp\"");
                return Err(PyValueError::new_err(text));
            }
        };
        let mut limits = Limits::default();
        limits.deadline = duration("deadline", self.deadline)?;
        let timeout = duration("timeout", self.timeout)?;
        let builder = Rank::builder().backend(backend).limits(limits).timeout(timeout);
        // Each call brings PyTorch's number of threads.
        Ok(builder.f32_products(self.f32_products).threads(1))
    }
}

fn duration(name: &str, seconds: f64) -> PyResult<Duration> {
    const YEAR: f64 = 365.0 * 24.0 * 3600.0;
    let text = || format!("{name} is {seconds} s, but must be from 0.01 s to a year");
    let duration = (0.01..=YEAR).contains(&seconds).then(|| Duration::from_secs_f64(seconds));
    duration.ok_or_else(|| PyValueError::new_err(text()))
}

/// Waits for the other ranks on a thread of its own, so that Ctrl-C is heard. After that, the thread
/// ends by the timeout.
pub(crate) fn build(py: Python, builder: Builder) -> PyResult<Rank> {
    let joining = thread::Builder::new().name("joining".into()).spawn(|| builder.build())?;
    while !joining.is_finished() {
        py.detach(|| thread::sleep(Duration::from_millis(2)));
        py.check_signals()?;
    }
    let bug = |_| PyRuntimeError::new_err("a bug in ring-attention kept the ring from forming");
    joining.join().map_err(bug)?.map_err(raise)
}

/// A free port, at which rank 0 will wait for the others.
#[pyclass(frozen, module = "ring_attention._native")]
pub(crate) struct Listener {
    listener: Mutex<Option<TcpListener>>,
    #[pyo3(get)]
    port: u16,
}

#[pymethods]
impl Listener {
    #[new]
    fn new(address: &str) -> PyResult<Self> {
        let listener = TcpListener::bind((address, 0))?;
        Ok(Self { port: listener.local_addr()?.port(), listener: Some(listener).into() })
    }
}

impl Listener {
    pub(crate) fn take(&self) -> PyResult<TcpListener> {
        let listener = self.listener.lock().unwrap_or_else(PoisonError::into_inner).take();
        listener.ok_or_else(|| PyValueError::new_err("the listener has been used"))
    }
}

/// The IP address of the network interface that has this name or address. IPv4 comes first.
#[pyfunction]
pub(crate) fn interface_address(name: &str) -> PyResult<Option<String>> {
    let mut all = if_addrs::get_if_addrs()?;
    all.retain(|found| found.ip().is_ipv4() || !found.is_link_local());
    all.retain(|found| found.name == name || name.parse() == Ok(found.ip()));
    Ok(all.iter().map(|found| found.ip()).min_by_key(|ip| ip.is_ipv6()).map(|ip| ip.to_string()))
}
