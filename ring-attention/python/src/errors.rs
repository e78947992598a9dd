//! The engine's errors as Python's.

use pyo3::{
    PyErr, create_exception,
    exceptions::{PyMemoryError, PyRuntimeError, PyValueError},
};
use ring_attention_engine::Error;

create_exception!(
    ring_attention,
    CommError,
    PyRuntimeError,
    "A rank was lost, or the ranks disagree. The ring is over, on every rank."
);

create_exception!(
    ring_attention,
    CacheFullError,
    PyRuntimeError,
    "A change to a cache is over its budget. Every rank raises this, and the cache is as it was."
);

pub(crate) fn raise(error: impl Into<Error>) -> PyErr {
    match error.into() {
        Error::InvalidInput(text) | Error::Unsupported(text) => PyValueError::new_err(text),
        Error::Exhausted(text) => PyMemoryError::new_err(text),
        error @ Error::CacheFull { .. } => CacheFullError::new_err(error.to_string()),
        Error::Comm(error) => CommError::new_err(error.to_string()),
        error => PyRuntimeError::new_err(error.to_string()),
    }
}
