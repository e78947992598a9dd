//! The module `ring_attention._native`: it lends PyTorch's tensors to the engine, and releases the GIL
//! while that works. It links to no part of PyTorch.

mod attention;
mod collectives;
mod errors;
mod joining;
mod rank;
mod sequence;
mod tensor;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        attention::Attention,
        collectives::fingerprint,
        errors::CommError,
        joining::{Listener, interface_address},
        rank::Rank,
        sequence::Sequence,
    };

    /// The 32-bit words of a call's state that come before its arrays.
    #[pymodule_export]
    const STATE_HEADER: usize = super::attention::STATE_HEADER;

    #[pymodule_export]
    const SOFTMAX_COLUMNS: usize = ring_attention_engine::SOFTMAX_COLUMNS;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
