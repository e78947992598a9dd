//! The handle on an NVIDIA GPU, and its settings.

use std::{any::Any, env, fmt, sync::Arc};

use comm_core::Group;

use super::{
    buffer::CudaBuffer,
    card::{self, Card, Properties},
    driver::{Driver, Handle},
    event::Event,
    nvrtc::Nvrtc,
    tuning::Tuning,
};
use crate::error::{Error, Result};

type Allocator = dyn Fn(usize) -> Result<CudaBuffer> + Send + Sync;

/// An NVIDIA GPU, with the stream that its work is queued on. [`Rank::cuda`](crate::Rank::cuda) gives it.
///
/// A call returns once its work is queued. Should a rank be lost after that, the results that needed its
/// blocks are NaN, and the next call gives the error.
///
/// All the handles on a GPU share one stream, unless they are
/// given [another](Self::with_stream). It has run on a simulator, and never on a card.
#[derive(Clone)]
pub struct Cuda {
    pub(super) card: &'static Card,
    pub(super) stream: Handle,
    pub(super) allocator: Option<Arc<Allocator>>,
    /// `None` if blocks travel through host memory.
    #[cfg(feature = "nccl")]
    pub(super) direct: Option<super::direct::Route>,
    deterministic: bool,
    tuning: Tuning,
}

impl Cuda {
    /// How many GPUs the process sees. The error names all that the kernels need and that is missing.
    pub fn count() -> Result<usize> {
        match (card::count(), Nvrtc::get()) {
            (Err(driver), Err(nvrtc)) => Err(Error::Unsupported(format!("{driver}; {nvrtc}"))),
            (count, nvrtc) => nvrtc.and(count),
        }
    }

    /// Tries a tiny kernel's compilation and loading on a GPU, and says which GPU, driver and NVRTC that
    /// took. The error names what is missing.
    pub fn probe(ordinal: usize) -> Result<String> {
        let Properties { name, capability, multiprocessors, memory, .. } =
            &Self::open(ordinal)?.card.properties;
        let (driver, [major, minor]) = (Driver::get()?.version(), Nvrtc::get()?.version);
        Ok(format!(
            "{name} (compute capability {capability}, {multiprocessors} multiprocessors, {} GiB); \
             driver for CUDA {}.{}; NVRTC {major}.{minor}",
            memory >> 30,
            driver / 1000,
            driver / 10 % 100
        ))
    }

    /// One whose blocks travel through host memory.
    pub(crate) fn open(ordinal: usize) -> Result<Self> {
        Self::count()?;
        let card = Card::get(ordinal)?;
        card.format()?;
        let deterministic = match env::var_os("RING_ATTENTION_DETERMINISTIC") {
            Some(value) if value == "0" => false,
            Some(value) if value != "1" && !value.is_empty() => {
                return Err(Error::InvalidInput(format!(
                    "RING_ATTENTION_DETERMINISTIC is {value:?}, but must be 0 or 1"
                )));
            }
            _ => true,
        };
        let (stream, tuning) = (card.streams.compute, Tuning::from_environment()?);
        Ok(Self {
            card,
            stream,
            allocator: None,
            #[cfg(feature = "nccl")]
            direct: None,
            deterministic,
            tuning,
        })
    }

    pub(crate) fn new(ordinal: usize, _job: &Group) -> Result<Self> {
        let cuda = Self::open(ordinal)?;
        #[cfg(feature = "nccl")]
        if _job.members().len() > 1 {
            return Ok(Self { direct: super::direct::Route::find(&cuda, _job)?, ..cuda });
        }
        Ok(cuda)
    }

    /// Has its work join a framework's `CUstream`. Calls on different streams are not ordered.
    ///
    /// # Safety
    ///
    /// The stream must be of this GPU's primary context, and must not be destroyed while the
    /// process uses the GPU: tables are kept on it from call to call.
    #[must_use]
    #[allow(unsafe_code)]
    pub unsafe fn with_stream(self, stream: usize) -> Self {
        Self { stream, ..self }
    }

    /// Has it take its working memory from a framework. `allocator` gives at least so many bytes, for
    /// use on the handle's stream. They are dropped while queued work still needs them, so the framework
    /// may give them only to later work of that stream.
    #[must_use]
    pub fn with_allocator(
        self,
        allocator: impl Fn(usize) -> Result<CudaBuffer> + Send + Sync + 'static,
    ) -> Self {
        Self { allocator: Some(Arc::new(allocator)), ..self }
    }

    /// Whether the gradient of the queries is summed in a fixed order, so that a job gives the same bits
    /// on every run. Without that the backward pass may be faster. The default is true, unless
    /// `RING_ATTENTION_DETERMINISTIC` is 0.
    #[must_use]
    pub fn with_deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// CUDA's number for the GPU.
    pub fn ordinal(&self) -> usize {
        self.card.ordinal
    }

    /// What the GPU calls itself.
    pub fn name(&self) -> &str {
        &self.properties().name
    }

    /// Whether its blocks go from device to device, over NCCL. Otherwise they go through host memory.
    pub fn is_direct(&self) -> bool {
        #[cfg(feature = "nccl")]
        if self.direct.is_some() {
            return true;
        }
        false
    }

    /// Waits for all the work in its stream, for half an hour at most.
    pub fn synchronize(&self) -> Result<()> {
        Event::after(self.card, self.stream)?.wait(|| Ok(()))
    }

    pub(crate) fn properties(&self) -> &Properties {
        &self.card.properties
    }

    pub(crate) fn is_deterministic(&self) -> bool {
        self.deterministic
    }

    /// Whether what is launched now runs beside NCCL's kernels, which need multiprocessors of their own.
    pub(crate) fn is_transferring(&self) -> bool {
        #[cfg(feature = "nccl")]
        if let Some(route) = &self.direct {
            return route.is_transferring.load(std::sync::atomic::Ordering::Relaxed);
        }
        false
    }

    /// The one `T` of this GPU in the process.
    pub(crate) fn per_card<T: Any + Default + Send + Sync>(&self) -> &'static T {
        self.card.kept(None)
    }

    /// The one `T` of this handle's stream, which may hold its [tables](Self::table).
    pub(crate) fn per_stream<T: Any + Default + Send + Sync>(&self) -> &'static T {
        self.card.kept(Some(self.stream))
    }

    /// The value that overrides a choice of the kernels.
    pub(crate) fn tuning(&self, name: &str) -> Option<usize> {
        self.tuning.get(name)
    }

    /// The same handle, with one more such value.
    pub(crate) fn with_setting(&self, name: &str, value: usize) -> Self {
        Self { tuning: self.tuning.with(name, value), ..self.clone() }
    }

    #[cfg(test)]
    pub(crate) fn with_tuning(self, text: &str) -> Result<Self> {
        Ok(Self { tuning: Tuning::parse(text)?, ..self })
    }
}

impl PartialEq for Cuda {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal() == other.ordinal()
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.ordinal(), self.name())
    }
}
