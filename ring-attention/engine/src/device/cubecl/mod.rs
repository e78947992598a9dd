//! The fused kernels for every device that CubeCL drives.
//!
//! [`code`] runs on the device. The rest chooses the tiles, describes each block and launches it.

mod backward;
mod buffer;
mod code;
mod driver;
mod forward;
mod pass;
mod report;
mod tables;
mod tiling;
mod wait;

pub(crate) use backward::BackwardKernel;
pub(crate) use buffer::GpuBuffer;
use cubecl::{
    ir::{FloatKind, UIntKind, features::TypeUsage},
    prelude::*,
};
pub(crate) use forward::{ForwardKernel, finalize};
pub(crate) use report::failure;
#[cfg(test)]
pub(crate) use tiling::PLANE;
pub(crate) use wait::wait;

use super::{Precision, Storage};
use crate::error::{Error, Result};

/// The most bytes in one array. Kernels index in 32 bits, and a launch has a few threads to spare.
const MAX_BYTES: u64 = (1 << 32) - (1 << 20);

/// A device's queue of work. What fails in it is recorded on the buffers that it should have written.
#[derive(Clone)]
pub(crate) struct Gpu {
    pub(crate) client: Client,
}

impl Gpu {
    /// Refuses, by name, a device that cannot run the kernels.
    pub(crate) fn check_driver(&self) -> Result<()> {
        let device = self.client.properties();
        let (name, bindings) = (&device.identity.name, device.hardware.max_bindings);
        driver::Driver { name, runtime: self.client.name(), bindings }.check()
    }

    /// The bytes in an array of this shape, if the device can hold it.
    pub(crate) fn fit(&self, shape: &[usize], element: usize) -> Result<usize> {
        let limit = self.client.properties().memory.max_page_size.min(MAX_BYTES);
        let bytes = shape.iter().try_fold(element, |bytes, &axis| bytes.checked_mul(axis));
        bytes.filter(|&bytes| bytes as u64 <= limit).ok_or_else(|| {
            Error::Exhausted(format!(
                "{shape:?} elements of {element} bytes are past this GPU's limit of {limit} bytes \
                 in one array: use more ranks"
            ))
        })
    }

    /// Memory that holds anything.
    pub(crate) fn allocate(&self, shape: &[usize], element: usize) -> Result<GpuBuffer> {
        let size = Some(self.fit(shape, element)?).filter(|&size| size > 0).unwrap_or(4);
        Ok(GpuBuffer::new(self, self.client.empty(size), size))
    }

    pub(crate) fn zeros(&self, shape: &[usize], precision: Precision) -> Result<GpuBuffer> {
        let mut buffer = self.allocate(shape, precision.element().size())?;
        buffer.clear(comm_core::Memory::size(&buffer));
        Ok(buffer)
    }

    pub(crate) fn upload<T: bytemuck::Pod>(&self, values: &[T]) -> Result<GpuBuffer> {
        match self.fit(&[values.len()], size_of::<T>())? {
            0 => self.allocate(&[], 4),
            size => {
                let handle = self.client.create_from_slice(bytemuck::cast_slice(values));
                Ok(GpuBuffer::new(self, handle, size))
            }
        }
    }

    /// Whether kernels can read and write numbers of this precision.
    pub(crate) fn holds(&self, precision: Precision) -> bool {
        self.stores(float(precision))
    }

    fn stores(&self, element: ElemType) -> bool {
        let usage = self.client.properties().type_usage(element);
        usage.is_superset(TypeUsage::Buffer | TypeUsage::Conversion)
    }

    /// A type that moves so many bytes at a time: 1, 2 or 4.
    fn word(&self, bytes: usize) -> ElemType {
        match bytes {
            1 => ElemType::UInt(UIntKind::U8),
            2 if self.stores(ElemType::UInt(UIntKind::U16)) => ElemType::UInt(UIntKind::U16),
            2 => float(Precision::F16),
            _ => ElemType::UInt(UIntKind::U32),
        }
    }

    /// Reports what has kept these buffers from being written, without waiting for the device.
    pub(crate) fn check<'a>(&self, buffers: impl IntoIterator<Item = &'a GpuBuffer>) -> Result<()> {
        Ok(self.client.check(buffers.into_iter().map(|buffer| &buffer.handle))?)
    }

    /// Has the device start on its queue. CUDA does so unasked, and a flush would wait for it.
    fn start(&self) -> Result<()> {
        if self.client.name().starts_with("wgpu") {
            self.client.flush()?;
        }
        Ok(())
    }

    /// At least so many cubes, which are numbered by `CUBE_POS`.
    fn grid(&self, cubes: usize) -> CubeCount {
        let most = self.client.properties().hardware.max_cube_count.0 as usize;
        let rows = cubes.div_ceil(most).max(1);
        CubeCount::Static(cubes.div_ceil(rows).max(1) as u32, rows as u32, 1)
    }

    /// At least one thread for each of so many elements.
    fn spread(&self, elements: usize) -> (CubeCount, CubeDim) {
        let threads = self.client.properties().hardware.max_units_per_cube.min(256);
        (self.grid(elements.div_ceil(threads as usize)), CubeDim::new_1d(threads))
    }
}

fn float(precision: Precision) -> ElemType {
    ElemType::Float(match precision {
        Precision::F32 => FloatKind::F32,
        Precision::F16 => FloatKind::F16,
        Precision::BF16 => FloatKind::BF16,
    })
}
