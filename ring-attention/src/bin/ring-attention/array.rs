//! Arrays whose dtype is known only at run time.

use std::fmt;

use burn::backend::{Backend, DTypeUsage, Dispatch};
use burn::tensor::{Bool, BoolStore, DType, Device, Tensor, TensorData};
use clap::ValueEnum;
use half::{bf16, f16};
use ring_attention::comm_core::Memory;

use crate::failure::{Failure, Result};

/// The type of an element. The command line can name only those that attention takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Scalar {
    F32,
    F16,
    #[value(name = "bf16")]
    BF16,
    #[value(skip)]
    F64,
    #[value(skip)]
    Bool,
    /// An integer of so many bytes that stands for a bool.
    #[value(skip)]
    Flag(usize),
}

impl Scalar {
    pub(crate) fn burn(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::F64 => DType::F64,
            Self::Bool | Self::Flag(_) => DType::Bool(BoolStore::Native),
        }
    }

    pub(crate) fn size(self) -> usize {
        if let Self::Flag(size) = self { size } else { self.burn().size() }
    }

    /// The dtype in which the library is given data of this one.
    pub(crate) fn computed(self) -> Self {
        match self {
            Self::F64 => Self::F32,
            Self::Flag(_) => Self::Bool,
            other => other,
        }
    }

    /// The most that rounding to this dtype changes a value of this magnitude.
    pub(crate) fn rounding(self, magnitude: f64) -> f64 {
        let (epsilon, smallest) = match self {
            Self::F16 => (f16::EPSILON.to_f64(), f16::MIN_POSITIVE.to_f64()),
            Self::BF16 => (bf16::EPSILON.to_f64(), bf16::MIN_POSITIVE.to_f64()),
            _ => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
        };
        epsilon / 2.0 * magnitude.max(smallest)
    }

    pub(crate) fn decode(self, bytes: &[u8]) -> impl Iterator<Item = f64> {
        use bytemuck::pod_read_unaligned as read;
        bytes.chunks_exact(self.size()).map(move |bytes| match self {
            Self::F32 => read::<f32>(bytes).into(),
            Self::F16 => read::<f16>(bytes).into(),
            Self::BF16 => read::<bf16>(bytes).into(),
            Self::F64 => read(bytes),
            Self::Bool | Self::Flag(_) => {
                let sign = -f64::from(bytes[bytes.len() - 1] >> 7);
                bytes.iter().rfold(sign, |high, &byte| high * 256.0 + f64::from(byte))
            }
        })
    }

    pub(crate) fn encode(self, values: impl Iterator<Item = f64>, bytes: &mut [u8]) {
        fn each<const N: usize>(
            values: impl Iterator<Item = f64>,
            bytes: &mut [u8],
            encode: impl Fn(f64) -> [u8; N],
        ) {
            bytes
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(values)
                .for_each(|(bytes, x)| *bytes = encode(x));
        }
        match self {
            Self::F32 => each(values, bytes, |x| (x as f32).to_le_bytes()),
            Self::F16 => each(values, bytes, |x| f16::from_f32(x as f32).to_le_bytes()),
            Self::BF16 => each(values, bytes, |x| bf16::from_f32(x as f32).to_le_bytes()),
            Self::F64 => each(values, bytes, f64::to_le_bytes),
            Self::Bool | Self::Flag(_) => each(values, bytes, |x| [u8::from(x != 0.0)]),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.burn().name())
    }
}

/// `[batch, heads, tokens, columns]`, dense.
pub(crate) struct Array {
    pub(crate) dtype: Scalar,
    pub(crate) shape: [usize; 4],
    pub(crate) bytes: Vec<u8>,
}

impl Array {
    pub(crate) fn zeros(dtype: Scalar, shape: [usize; 4]) -> Result<Self> {
        let size = shape.iter().try_fold(dtype.size(), |size, &axis| size.checked_mul(axis));
        let bytes = size.and_then(|size| bytemuck::try_zeroed_vec(size).ok());
        let failure = || Failure::other(format!("there is no memory for {dtype} {shape:?}"));
        Ok(Self { dtype, shape, bytes: bytes.ok_or_else(failure)? })
    }

    /// Axes that the tensor lacks, at the end, have length 1. One that was widened is rounded.
    pub(crate) fn from_tensor<const D: usize>(tensor: Tensor<D>, dtype: Scalar) -> Result<Self> {
        let shape = std::array::from_fn(|axis| tensor.dims().get(axis).copied().unwrap_or(1));
        let unread =
            |error: &dyn fmt::Debug| Failure::other(format!("cannot read a result: {error:?}"));
        if shape.contains(&0) {
            return Self::zeros(dtype, shape);
        }
        let data = tensor.try_into_data().map_err(|error| unread(&error))?;
        let held = if data.dtype() == DType::F32 { Scalar::F32 } else { dtype };
        let bytes = data.bytes().host().ok_or_else(|| unread(&"the device has failed"))?.to_vec();
        Self { dtype: held, shape, bytes }.convert(dtype)
    }

    /// A dtype that the device cannot put to this `usage` is widened.
    pub(crate) fn into_tensor(self, device: &Device, usage: DTypeUsage) -> Result<Tensor<4>> {
        let able = Dispatch::dtype_usage(device.as_dispatch(), self.dtype.burn()).contains(usage);
        let dtype = if able { self.dtype } else { Scalar::F32 };
        Ok(Tensor::from_data(self.convert(dtype)?.into_data(), (device, dtype.burn())))
    }

    pub(crate) fn into_mask(self, device: &Device) -> Tensor<4, Bool> {
        Tensor::from_data(self.into_data(), device)
    }

    fn into_data(self) -> TensorData {
        TensorData::from_bytes_vec(self.bytes, self.shape, self.dtype.burn())
    }

    pub(crate) fn convert(self, dtype: Scalar) -> Result<Self> {
        if dtype == self.dtype {
            return Ok(self);
        }
        let mut converted = Self::zeros(dtype, self.shape)?;
        dtype.encode(self.dtype.decode(&self.bytes), &mut converted.bytes);
        Ok(converted)
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.shape[3] * self.dtype.size()
    }

    fn row_start(&self, [entry, head, token]: [usize; 3]) -> usize {
        ((entry * self.shape[1] + head) * self.shape[2] + token) * self.row_bytes()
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

    pub(crate) fn all_values(&self) -> impl Iterator<Item = f64> {
        self.dtype.decode(&self.bytes)
    }
}
