//! A `torch.Tensor`'s memory, borrowed for one call.
#![allow(unsafe_code)]

use std::{ptr, slice};

use bytemuck::Pod;
use pyo3::{intern, prelude::*, sync::PyOnceLock};
use ring_attention_engine::{ElementType, Error, Result, Strided, support::require};

/// It keeps the tensor alive. As with PyTorch's own operators, other threads must not change or resize
/// it during a call.
pub(crate) struct Tensor {
    pub(crate) name: &'static str,
    _owner: Py<PyAny>,
    address: usize,
    /// From the first element to just past the last.
    bytes: usize,
    pub(crate) dtype: ElementType,
    pub(crate) shape: Vec<usize>,
    strides: Vec<usize>,
    /// `None` on the CPU.
    #[cfg(feature = "cuda")]
    pub(crate) gpu: Option<crate::cuda::GpuMemory>,
}

const DTYPES: [(&str, ElementType); 10] = {
    use ElementType::*;
    [
        ("float32", F32),
        ("bfloat16", BF16),
        ("float16", F16),
        ("int32", I32),
        ("int64", I64),
        ("bool", Bool),
        ("uint8", U8),
        ("float64", F64),
        ("int16", I16),
        ("int8", I8),
    ]
};

fn element_type(dtype: &Bound<PyAny>) -> PyResult<Option<ElementType>> {
    static OBJECTS: PyOnceLock<Vec<Py<PyAny>>> = PyOnceLock::new();
    let objects = OBJECTS.get_or_try_init(dtype.py(), || {
        let torch = dtype.py().import("torch")?;
        DTYPES.iter().map(|(name, _)| torch.getattr(*name).map(Bound::unbind)).collect()
    })?;
    Ok(objects.iter().position(|object| object.is(dtype)).map(|index| DTYPES[index].1))
}

impl Tensor {
    /// It is copied only if the elements along its last axis are not neighbours.
    pub(crate) fn new(name: &'static str, tensor: &Bound<PyAny>) -> Result<Self> {
        Self::read(name, tensor).unwrap_or_else(|error| {
            Err(Error::InvalidInput(format!("{name} is not a plain dense tensor: {error}")))
        })
    }

    pub(crate) fn optional(
        name: &'static str,
        tensor: &Option<Bound<PyAny>>,
    ) -> Result<Option<Self>> {
        tensor.as_ref().map(|tensor| Self::new(name, tensor)).transpose()
    }

    fn read(name: &'static str, tensor: &Bound<PyAny>) -> PyResult<Result<Self>> {
        let py = tensor.py();
        let is_cpu = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?;
        if !(is_cpu
            || cfg!(feature = "cuda") && tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()?)
        {
            let device = tensor.getattr("device")?;
            let text =
                format!("{name} is on {device}, but only CPU and CUDA tensors are supported");
            return Ok(Err(Error::Unsupported(text)));
        }
        let given = tensor.getattr(intern!(py, "dtype"))?;
        let Some(dtype) = element_type(&given)? else {
            return Ok(Err(Error::Unsupported(format!(
                "{name} is {given}, which is not supported"
            ))));
        };
        let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
        let strides: Vec<usize> = tensor.call_method0(intern!(py, "stride"))?.extract()?;
        let is_empty = shape.contains(&0);
        if !is_empty && shape.last() > Some(&1) && strides.last() != Some(&1) {
            return Self::read(name, &tensor.call_method0("contiguous")?);
        }
        let last =
            shape.iter().zip(&strides).map(|(length, stride)| length.saturating_sub(1) * stride);
        let bytes = if is_empty { 0 } else { (last.sum::<usize>() + 1) * dtype.size() };
        let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        // A storage can be freed under its tensors, as FSDP does.
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let held: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        if !is_empty && (address == 0 || held < bytes || !address.is_multiple_of(dtype.size())) {
            let text = format!("{name} has shape {shape:?}, but its memory is freed or misaligned");
            return Ok(Err(Error::InvalidInput(text)));
        }
        // An empty tensor may have no address, but a slice needs one that is aligned.
        let address = if is_empty { align_of::<u64>() } else { address };
        Ok(Ok(Self {
            name,
            _owner: tensor.clone().unbind(),
            address,
            bytes,
            dtype,
            shape,
            strides,
            #[cfg(feature = "cuda")]
            gpu: (!is_cpu)
                .then(|| crate::cuda::GpuMemory::new(tensor, address, bytes))
                .transpose()?,
        }))
    }

    fn check_on_host(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            let text = format!("{} is on cuda:{}, but the call is on cpu", self.name, gpu.ordinal);
            return Err(Error::InvalidInput(text));
        }
        Ok(())
    }

    pub(crate) fn memory(&self) -> Result<&[u8]> {
        self.check_on_host()?;
        // SAFETY: PyTorch keeps a tensor's elements within its storage, which `_owner` keeps alive.
        Ok(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.bytes) })
    }

    pub(crate) fn memory_mut(&mut self) -> Result<&mut [u8]> {
        self.check_on_host()?;
        // SAFETY: as above. The package passes as outputs only tensors that it has just made, or that it
        // passes once and alone.
        Ok(unsafe {
            slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.address), self.bytes)
        })
    }

    /// Gives a tensor of `[batch, heads, tokens]` a last axis of 1.
    pub(crate) fn column(mut self) -> Self {
        self.shape.push(1);
        self.strides.push(1);
        self
    }

    /// Takes an int32 tensor for the f32 values that it holds. As such, autograd leaves it alone.
    pub(crate) fn holding_f32(self) -> Result<Self> {
        require!(
            self.dtype == ElementType::I32,
            "{} is {}, but must be i32",
            self.name,
            self.dtype
        );
        Ok(Self { dtype: ElementType::F32, ..self })
    }

    pub(crate) fn geometry(&self) -> Result<Strided<()>> {
        let (name, shape) = (self.name, &self.shape);
        let (Ok(shape), Some(&strides)) = (shape[..].try_into(), self.strides.first_chunk()) else {
            return Err(Error::InvalidInput(format!(
                "{name} has shape {shape:?}, but must have 4 axes"
            )));
        };
        Ok(Strided::new((), self.dtype, shape).with_strides(strides))
    }

    fn check_contiguous(&self) -> Result<()> {
        let mut axes =
            self.shape.iter().zip(&self.strides).rev().filter(|(length, _)| **length != 1);
        let elements =
            axes.try_fold(1, |inner, (length, stride)| (*stride == inner).then(|| inner * length));
        require!(self.bytes == 0 || elements.is_some(), "{} is not contiguous", self.name);
        Ok(())
    }

    /// The bytes of a contiguous tensor, as values of any type that is no wider than its own.
    pub(crate) fn values<T: Pod>(&self) -> Result<&[T]> {
        self.check_contiguous()?;
        bytemuck::try_cast_slice(self.memory()?).map_err(|_| wrong_dtype(self.name, self.dtype))
    }

    pub(crate) fn values_mut<T: Pod>(&mut self) -> Result<&mut [T]> {
        self.check_contiguous()?;
        let (name, dtype) = (self.name, self.dtype);
        bytemuck::try_cast_slice_mut(self.memory_mut()?).map_err(|_| wrong_dtype(name, dtype))
    }

    /// The values of a contiguous tensor that must have this `dtype`.
    pub(crate) fn values_of<T: Pod>(&self, dtype: ElementType) -> Result<&[T]> {
        require!(self.dtype == dtype, "{} is {}, but must be {dtype}", self.name, self.dtype);
        self.values()
    }
}

fn wrong_dtype(name: &str, dtype: ElementType) -> Error {
    Error::InvalidInput(format!("{name} cannot be {dtype}"))
}
