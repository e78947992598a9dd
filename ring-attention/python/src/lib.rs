//! The module `ring_attention._native`: it lends PyTorch's tensors to the engine, and releases the GIL
//! while that works. It links to no part of PyTorch.

mod attention;
mod cache;
mod collectives;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod errors;
mod joining;
mod rank;
mod sequence;
mod tensor;
mod warnings;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        attention::Attention,
        cache::Cache,
        collectives::fingerprint,
        errors::{CacheFullError, CommError},
        joining::{Listener, interface_address},
        rank::Rank,
        sequence::Sequence,
    };

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        super::warnings::collect();
        Ok(())
    }

    #[pymodule_export]
    const SOFTMAX_COLUMNS: usize = ring_attention_engine::SOFTMAX_COLUMNS;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
