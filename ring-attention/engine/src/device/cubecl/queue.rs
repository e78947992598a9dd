//! A device's queue of work, and what the device can do.

use cubecl::{
    future::DynFut,
    ir::{UIntKind, features::TypeUsage},
    prelude::*,
};

use super::{driver, dtype::float, wait};
use crate::{
    error::{Error, Result},
    spec::Precision,
};

/// The most bytes in one array. Kernels index in 32 bits, and a launch has a few threads to spare.
const MAX_BYTES: u64 = (1 << 32) - (1 << 20);

/// A device's queue of work. What fails in it is recorded on the buffers that it should have written.
#[derive(Clone)]
pub(super) struct Queue {
    pub(super) client: Client,
}

impl PartialEq for Queue {
    fn eq(&self, other: &Self) -> bool {
        self.client.service_id() == other.client.service_id()
    }
}

impl Queue {
    /// Refuses, by name, a device that cannot run the kernels.
    pub(super) fn check_driver(&self) -> Result<()> {
        let device = self.client.properties();
        let (name, bindings) = (&device.identity.name, device.hardware.max_bindings);
        driver::Driver { name, runtime: self.client.name(), bindings }.check()
    }

    /// The bytes in an array of this shape, if the device can hold it.
    pub(super) fn fit(&self, shape: &[usize], element: usize) -> Result<usize> {
        let limit = self.client.properties().memory.max_page_size.min(MAX_BYTES);
        let bytes = shape.iter().try_fold(element, |bytes, &axis| bytes.checked_mul(axis));
        bytes.filter(|&bytes| bytes as u64 <= limit).ok_or_else(|| {
            Error::Exhausted(format!(
                "{shape:?} elements of {element} bytes are past this GPU's limit of {limit} bytes \
                 in one array: use more ranks"
            ))
        })
    }

    /// Whether kernels can read and write numbers of this type.
    pub(super) fn stores(&self, element: ElemType) -> bool {
        let usage = self.client.properties().type_usage(element);
        usage.is_superset(TypeUsage::Buffer | TypeUsage::Conversion)
    }

    /// A type that moves so many bytes at a time: 1, 2 or 4.
    pub(super) fn word(&self, bytes: usize) -> ElemType {
        match bytes {
            1 => ElemType::UInt(UIntKind::U8),
            2 if self.stores(ElemType::UInt(UIntKind::U16)) => ElemType::UInt(UIntKind::U16),
            2 => float(Precision::F16),
            _ => ElemType::UInt(UIntKind::U32),
        }
    }

    /// Has the device start on its queue.
    pub(super) fn start(&self) -> Result<()> {
        Ok(self.client.flush()?)
    }

    /// Calls `ask`, which puts a read or a fence in the queue, and returns the [wait] for that.
    ///
    /// On OpenGL, the thread that polls for it panics if a kernel is compiled for 6 s meanwhile, and
    /// the wait then never ends. So for WGSL the device takes no other work until it is done.
    pub(super) fn request<T: Send + 'static>(
        &self,
        ask: impl FnOnce() -> DynFut<Result<T>> + Send,
    ) -> DynFut<Result<T>> {
        if !self.client.name().contains("wgsl") {
            return ask();
        }
        let done = self.client.exclusive(|| wait(ask(), || Ok(())));
        Box::pin(async { done? })
    }

    /// At least so many cubes, which are numbered by `CUBE_POS`.
    pub(super) fn grid(&self, cubes: usize) -> CubeCount {
        let most = self.client.properties().hardware.max_cube_count.0 as usize;
        let rows = cubes.div_ceil(most).max(1);
        CubeCount::Static(cubes.div_ceil(rows).max(1) as u32, rows as u32, 1)
    }

    /// At least one thread for each of so many elements.
    pub(super) fn spread(&self, elements: usize) -> (CubeCount, CubeDim) {
        let threads = self.client.properties().hardware.max_units_per_cube.min(256);
        (self.grid(elements.div_ceil(threads as usize)), CubeDim::new_1d(threads))
    }
}
