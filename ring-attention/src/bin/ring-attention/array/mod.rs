//! Arrays in host memory, whose dtype is known only at run time.

mod bytes;
mod scalar;

pub(crate) use bytes::Bytes;
pub(crate) use scalar::Scalar;

use crate::{
    failure::{Failure, Result},
    order::Order,
};

/// `[batch, heads, tokens, columns]`, with no gaps between its rows.
pub(crate) struct Array {
    pub(crate) dtype: Scalar,
    pub(crate) shape: [usize; 4],
    /// How the rows lie in `bytes`. It changes neither `shape` nor the index of a row.
    pub(crate) order: Order,
    pub(crate) bytes: Bytes,
}

impl Array {
    pub(crate) fn zeros(dtype: Scalar, shape: [usize; 4], order: Order) -> Result<Self> {
        let size = shape.iter().try_fold(dtype.size(), |size, &axis| size.checked_mul(axis));
        let failure = || Failure::other(format!("there is no memory for {dtype} {shape:?}"));
        Ok(Self { dtype, shape, order, bytes: size.and_then(Bytes::zeros).ok_or_else(failure)? })
    }

    /// An array that is filled from the start of `bytes`, which a device has given back.
    pub(crate) fn copy_of(
        bytes: &[u8],
        dtype: Scalar,
        shape: [usize; 4],
        order: Order,
    ) -> Result<Self> {
        let mut array = Self::zeros(dtype, shape, order)?;
        let short =
            || Failure::other(format!("{} bytes are too few for {dtype} {shape:?}", bytes.len()));
        let bytes = bytes.get(..array.bytes.len()).ok_or_else(short)?;
        array.bytes.copy_from_slice(bytes);
        Ok(array)
    }

    pub(crate) fn convert(self, dtype: Scalar) -> Result<Self> {
        if dtype == self.dtype {
            return Ok(self);
        }
        let mut converted = Self::zeros(dtype, self.shape, self.order)?;
        dtype.encode(self.dtype.decode(&self.bytes), &mut converted.bytes);
        Ok(converted)
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.shape[3] * self.dtype.size()
    }

    fn row_start(&self, index: [usize; 3]) -> usize {
        self.order.row(self.shape, index) as usize * self.row_bytes()
    }

    pub(crate) fn row(&self, index: [usize; 3]) -> &[u8] {
        &self.bytes[self.row_start(index)..][..self.row_bytes()]
    }

    pub(crate) fn row_mut(&mut self, index: [usize; 3]) -> &mut [u8] {
        let (start, len) = (self.row_start(index), self.row_bytes());
        &mut self.bytes[start..][..len]
    }

    pub(crate) fn values(&self, index: [usize; 3]) -> impl Iterator<Item = f64> {
        self.dtype.decode(self.row(index))
    }

    pub(crate) fn value(&self, index: [usize; 3], column: usize) -> f64 {
        let bytes = &self.row(index)[column * self.dtype.size()..];
        self.dtype.decode(bytes).next().unwrap_or(f64::NAN)
    }

    /// In the order in which they lie in memory.
    pub(crate) fn all_values(&self) -> impl Iterator<Item = f64> {
        self.dtype.decode(&self.bytes)
    }
}
