//! The paged cache.

use pyo3::{prelude::*, types::PyByteArray};
use ring_attention_engine::{
    self as engine, CacheConfig, KeysAndValues, Quantization, Result, SequenceId, Strategy, Tokens,
    Window,
};

use crate::{
    attention::Attention,
    device::{Lender, Placement, on_device},
    errors::raise,
    rank::Rank,
    sequence::named,
    tensor::Tensor,
};

#[pyclass(module = "ring_attention._native")]
pub(crate) struct Cache {
    // Its clone of the rank is dropped first, so the other decides how the job is left.
    inner: engine::Cache,
    rank: Py<Rank>,
}

#[derive(FromPyObject)]
struct Settings {
    layers: usize,
    /// For each layer, a distance and a number of first tokens.
    windows: Vec<Option<(usize, usize)>>,
    rollback: usize,
    dtype: Option<String>,
    budget: Option<usize>,
    strategy: String,
}

impl Settings {
    fn config(self) -> Result<CacheConfig> {
        let window = |(distance, first)| Window::new(distance).first_tokens(first);
        let strategies = [Strategy::Auto, Strategy::Ring, Strategy::AllGather, Strategy::PassQ];
        let config = CacheConfig::new(self.layers)
            .windows(self.windows.into_iter().map(|it| it.map(window)))
            .rollback(self.rollback)
            .strategy(named("strategy", &self.strategy, &strategies)?);
        let formats = [Quantization::Int8, Quantization::Fp8];
        let format = self.dtype.map(|name| named("dtype", &name, &formats)).transpose()?;
        let config = format.into_iter().fold(config, CacheConfig::quantize);
        Ok(self.budget.into_iter().fold(config, CacheConfig::budget))
    }
}

/// A sequence, and then its count of tokens and their spans, or the parent of each draft.
#[derive(FromPyObject)]
enum NewTokens {
    Run(u64, usize, Vec<(usize, usize)>),
    Tree(u64, Vec<Option<usize>>),
}

impl From<NewTokens> for Tokens {
    fn from(new: NewTokens) -> Self {
        match new {
            NewTokens::Run(id, count, spans) => Self::new(SequenceId(id), count)
                .bidirectional(spans.into_iter().map(|(start, end)| start..end)),
            NewTokens::Tree(id, parents) => Self::tree(SequenceId(id), parents),
        }
    }
}

/// The bytes of an array, its dtype and its shape.
type Plain<'py> = (Bound<'py, PyByteArray>, String, [usize; 4]);

impl Cache {
    /// A layer's call holds the cache's lock, and may want the GIL. So none is waited for with the other.
    fn with<T: Send>(
        &mut self,
        py: Python,
        work: impl FnOnce(&mut engine::Cache) -> Result<T> + Send,
    ) -> PyResult<T> {
        self.rank.get().run(py, Ok(()), |_, ()| work(&mut self.inner))
    }
}

#[pymethods]
impl Cache {
    #[new]
    fn new(rank: Bound<Rank>, settings: Settings) -> PyResult<Self> {
        let config = settings.config().map_err(raise)?;
        let inner = rank.get().run(rank.py(), Ok(()), |rank, ()| rank.cache(config))?;
        Ok(Self { inner, rank: rank.unbind() })
    }

    fn add(&mut self, py: Python) -> PyResult<u64> {
        self.with(py, |cache| Ok(cache.add().0))
    }

    fn fork(&mut self, py: Python, id: u64) -> PyResult<u64> {
        self.with(py, |cache| Ok(cache.fork(SequenceId(id))?.0))
    }

    fn remove(&mut self, py: Python, id: u64) -> PyResult<()> {
        self.with(py, |cache| cache.remove(SequenceId(id)))
    }

    fn length(&mut self, py: Python, id: u64) -> PyResult<usize> {
        self.with(py, |cache| cache.length(SequenceId(id)))
    }

    fn shorten(&mut self, py: Python, id: u64, length: usize) -> PyResult<()> {
        self.with(py, |cache| cache.shorten(SequenceId(id), length))
    }

    fn keep(&mut self, py: Python, id: u64, last: usize) -> PyResult<()> {
        self.with(py, |cache| cache.keep(SequenceId(id), last))
    }

    fn abandon(&mut self, py: Python) -> PyResult<()> {
        self.with(py, |cache| {
            cache.abandon();
            Ok(())
        })
    }

    /// In use, free and reserved.
    fn bytes(&mut self, py: Python) -> PyResult<(usize, Option<usize>, usize)> {
        self.with(py, |cache| Ok((cache.bytes(), cache.free_bytes(), cache.reserved_bytes())))
    }

    fn step(&mut self, py: Python, tokens: Vec<NewTokens>, padded: bool) -> PyResult<Attention> {
        let step =
            |it: &mut engine::Cache| if padded { it.padded_step(tokens) } else { it.step(tokens) };
        Ok(Attention { inner: self.with(py, step)?, rank: self.rank.clone_ref(py) })
    }

    fn read<'py>(&mut self, py: Python<'py>, id: u64, layer: usize) -> PyResult<[Plain<'py>; 2]> {
        let KeysAndValues { k, v, .. } =
            self.with(py, |cache| cache.read(SequenceId(id), layer))?;
        Ok([k, v].map(|rows| {
            let (dtype, shape) = (rows.dtype().to_string(), rows.shape());
            (PyByteArray::new(py, &rows.into_memory()), dtype, shape)
        }))
    }

    fn load(&mut self, py: Python, length: usize) -> PyResult<u64> {
        self.with(py, |cache| Ok(cache.load(length)?.0))
    }

    fn write(
        &mut self,
        id: u64,
        layer: usize,
        k: Bound<PyAny>,
        v: Bound<PyAny>,
        threads: usize,
    ) -> PyResult<()> {
        let (py, rank, cache) = (k.py(), self.rank.get(), &mut self.inner);
        let lend = || {
            let (k, v) = (Tensor::new("k", &k)?, Tensor::new("v", &v)?);
            Ok((Placement::of(py, &k, threads)?, k, v))
        };
        rank.run(py, lend(), |job, (placement, k, v)| {
            on_device!(rank, *placement, |device| {
                let views = Lender::view(device, k).and_then(|k| Ok((k, Lender::view(device, v)?)));
                let (k, v) = views.map_err(|error| job.refuse(error))?;
                cache.write(device, SequenceId(id), layer, k, v)
            })
        })
    }
}
