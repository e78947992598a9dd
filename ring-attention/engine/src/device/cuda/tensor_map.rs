//! The descriptors through which Hopper's copy unit (TMA) moves tiles.
#![allow(unsafe_code)]

use std::ffi::c_int;

use comm_core::ElementType;

use super::handle::Cuda;
use crate::error::{Error, Result};

/// A `CUtensorMap`, to put in a kernel's parameter.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(64))]
pub(crate) struct TensorMap(pub(crate) [u64; 16]);

/// An array, and the tiles that it is moved in. Axes are listed from the innermost. What lies outside
/// the array reads as zero, and is not written.
#[derive(Debug)]
pub(crate) struct TensorLayout<'a> {
    pub(crate) address: u64,
    pub(crate) dtype: ElementType,
    pub(crate) shape: &'a [u64],
    /// In bytes, for all axes but the first.
    pub(crate) strides: &'a [u64],
    pub(crate) tile: &'a [u32],
    /// The bytes that shared memory is swizzled over: 0, 32, 64 or 128.
    pub(crate) swizzle: usize,
}

/// CUDA 13's header asks for this alignment of a map that the driver writes.
#[derive(Default)]
#[repr(C, align(128))]
struct Aligned(TensorMap);

impl Cuda {
    pub(crate) fn tensor_map(&self, layout: &TensorLayout) -> Result<TensorMap> {
        const NOT_INTERLEAVED: c_int = 0;
        const PROMOTE_128_BYTES: c_int = 2;
        const FILL_WITH_ZEROS: c_int = 0;
        let TensorLayout { address, dtype, shape, strides, tile, swizzle } = *layout;
        let refused = || Error::Device(format!("there is no tensor map of {layout:?}"));
        let dtype = match dtype {
            ElementType::F16 => 6,
            ElementType::F32 => 7,
            ElementType::BF16 => 9,
            _ => return Err(refused()),
        };
        let swizzle = [0, 32, 64, 128].iter().position(|&bytes| bytes == swizzle);
        let (swizzle, axes, steps) = (swizzle.ok_or_else(refused)?, shape.len(), [1; 5]);
        if axes > steps.len() || tile.len() != axes || strides.len() + 1 != axes {
            return Err(refused());
        }
        let mut map = Aligned::default();
        // SAFETY: each list has an entry for each of its axes. The driver only writes the map.
        let status = self.card.within(|cu| unsafe {
            (cu.encode_tensor_map)(
                (&raw mut map).cast(),
                dtype,
                axes as u32,
                address,
                shape.as_ptr(),
                strides.as_ptr(),
                tile.as_ptr(),
                steps.as_ptr(),
                NOT_INTERLEAVED,
                swizzle as c_int,
                PROMOTE_128_BYTES,
                FILL_WITH_ZEROS,
            )
        })?;
        if status != 0 {
            self.card.driver.check(&format!("make a tensor map of {layout:?}"), status)?;
        }
        // Drivers up to CUDA 13.1 set a bit that can make copies from a small array with gaps go wrong.
        // CUTLASS and Triton both clear it like this.
        let steps = [layout.dtype.size() as u64].into_iter().chain(strides.iter().copied());
        let reach: u64 = shape.iter().zip(steps).map(|(length, step)| (length - 1) * step).sum();
        if reach < 128 << 10 && self.card.driver.version() <= 13_010 {
            map.0.0[1] &= !(1 << 21);
        }
        Ok(map.0)
    }
}
