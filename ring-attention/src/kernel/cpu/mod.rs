//! The fused CPU kernel.
//!
//! Queries lie in the vector lanes. A tile of queries is transposed and scaled once; keys and values
//! are then broadcast from where they lie, with no packing, and row maxima, sums and masks are
//! plain vertical operations. The query heads that share a K/V head share a tile.

mod floats;
mod forward;
mod isa;
mod math;
mod softmax;
mod tile;
mod workers;

use burn::tensor::Bytes;
pub(crate) use forward::Forward;
pub(crate) use isa::Isa;
use workers::{Aligned, Workers};

use crate::{Result, error::zeroed};

/// A rank's compute threads, and the memory that they reuse from call to call.
pub(crate) struct Cpu {
    isa: Isa,
    workers: Workers,
    state: Aligned,
}

impl Cpu {
    pub(crate) fn new(isa: Isa, threads: usize) -> Result<Self> {
        Ok(Self { isa, workers: Workers::new(threads)?, state: Aligned::default() })
    }
}

fn allocate(bytes: usize) -> Result<Bytes> {
    Ok(Bytes::from_elems(zeroed::<f32>(&[bytes.div_ceil(4)])?))
}
