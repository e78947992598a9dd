//! The dtypes of a call, and of the rows of its arrays.

use comm_core::ElementType;

use crate::error::{Error, Result};

/// A dtype that attention takes for q, k, v and the output. All arithmetic is in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Precision {
    F32,
    F16,
    BF16,
}

impl Precision {
    /// The precision of `dtype`. Any other dtype is an error, which calls the tensor `name`.
    pub(crate) fn of(name: &str, dtype: ElementType) -> Result<Self> {
        match dtype {
            ElementType::F32 => Ok(Self::F32),
            ElementType::F16 => Ok(Self::F16),
            ElementType::BF16 => Ok(Self::BF16),
            other => Err(Error::InvalidInput(format!("{name} is {other}, not f32, f16 or bf16"))),
        }
    }

    pub(crate) fn element(self) -> ElementType {
        match self {
            Self::F32 => ElementType::F32,
            Self::F16 => ElementType::F16,
            Self::BF16 => ElementType::BF16,
        }
    }
}

/// What one row of an array holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RowType {
    pub(crate) dtype: ElementType,
    pub(crate) columns: usize,
}

impl RowType {
    pub(crate) fn f32(columns: usize) -> Self {
        Self { dtype: ElementType::F32, columns }
    }

    /// The bytes in `rows` such rows.
    pub(crate) fn bytes(self, rows: usize) -> usize {
        rows * self.columns * self.dtype.size()
    }
}
