//! Arrays on a device, and their way there and back.

use std::borrow::{Borrow, BorrowMut};

use ring_attention_engine::{Cpu, Device, Strided, View, ViewMut};

use crate::{
    array::{Array, Bytes, Scalar},
    failure::Result,
    order::Order,
};

/// How the elements of an array lie in its memory.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub(super) dtype: Scalar,
    /// `[batch, heads, tokens, columns]`, in any order.
    pub(super) shape: [usize; 4],
    pub(super) order: Order,
}

impl Format {
    fn strided<R>(self, memory: R) -> Strided<R> {
        let array = Strided::new(memory, self.dtype.element(), self.order.in_memory(self.shape));
        if self.order == Order::Bhsd { array } else { array.transposed() }
    }
}

/// A device, and how the program's arrays get to it.
pub(super) trait Transfer: Device {
    /// What owns an array's memory there.
    type Storage: BorrowMut<Self::Memory>;

    fn put(&self, bytes: Bytes) -> Result<Self::Storage>;

    /// Memory for a result, which may hold anything.
    fn reserve(&self, format: Format) -> Result<Self::Storage>;

    fn take(&self, storage: Self::Storage, format: Format) -> Result<Array>;

    /// Waits for the work that it has been given.
    fn finish(&self) -> Result<()>;
}

/// The CPU works on the program's own arrays, so nothing is copied.
impl Transfer for Cpu {
    type Storage = Bytes;

    fn put(&self, bytes: Bytes) -> Result<Bytes> {
        Ok(bytes)
    }

    fn reserve(&self, Format { dtype, shape, order }: Format) -> Result<Bytes> {
        Ok(Array::zeros(dtype, shape, order)?.bytes)
    }

    fn take(&self, bytes: Bytes, Format { dtype, shape, order }: Format) -> Result<Array> {
        Ok(Array { dtype, shape, order, bytes })
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

/// On a GPU, arrays are copied.
#[cfg(any(feature = "cuda-kernels", feature = "wgpu"))]
macro_rules! transfer_by_copy {
    ($gpu:ty) => {
        impl Transfer for $gpu {
            type Storage = Self::Buffer;

            fn put(&self, bytes: Bytes) -> Result<Self::Buffer> {
                Ok(if bytes.is_empty() { self.allocate(0)? } else { self.upload(&bytes)? })
            }

            fn reserve(&self, format: Format) -> Result<Self::Buffer> {
                Ok(self.array(format.dtype.element(), format.shape)?.into_memory())
            }

            fn take(&self, buffer: Self::Buffer, format: Format) -> Result<Array> {
                let Format { dtype, shape, order } = format;
                let bytes = if shape.contains(&0) { Vec::new() } else { self.download(&buffer)? };
                Array::copy_of(&bytes, dtype, shape, order)
            }

            fn finish(&self) -> Result<()> {
                Ok(self.synchronize()?)
            }
        }
    };
}

#[cfg(feature = "cuda-kernels")]
transfer_by_copy!(ring_attention_engine::Cuda);
#[cfg(feature = "wgpu")]
transfer_by_copy!(ring_attention_engine::Gpu);

/// An array in a device's memory.
pub(super) struct Resident<D: Transfer> {
    pub(super) format: Format,
    storage: D::Storage,
}

impl<D: Transfer> Resident<D> {
    /// A dtype that the device lacks is widened on the host first.
    pub(super) fn upload(device: &D, array: Array) -> Result<Self> {
        let given = array.dtype;
        let held = if device.supports(given.element()) { given } else { given.widened() };
        let Array { dtype, shape, order, bytes } = array.convert(held)?;
        Ok(Self { format: Format { dtype, shape, order }, storage: device.put(bytes)? })
    }

    pub(super) fn reserve(device: &D, format: Format) -> Result<Self> {
        Ok(Self { format, storage: device.reserve(format)? })
    }

    /// An array that is held in a wider type is rounded to `dtype` on the host.
    pub(super) fn download(self, device: &D, dtype: Scalar) -> Result<Array> {
        device.take(self.storage, self.format)?.convert(dtype)
    }

    pub(super) fn view(&self) -> View<'_, D::Memory> {
        self.format.strided(self.storage.borrow())
    }

    pub(super) fn view_mut(&mut self) -> ViewMut<'_, D::Memory> {
        self.format.strided(self.storage.borrow_mut())
    }
}
