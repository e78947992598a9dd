//! The fused CPU kernel.
//!
//! Queries lie in the vector lanes. A tile of queries is transposed and scaled once; keys and values
//! are then broadcast an element at a time, and row maxima, sums and masks are plain vertical
//! operations. The query heads that share a K/V head share a tile. Where they
//! fill only a few, as in decoding, a kernel of [another shape](decode) takes over.

mod across;
mod adjust;
mod ahead;
mod backward;
mod band;
mod bias;
mod blocking;
mod call;
mod cell;
mod decode;
mod ends;
mod floats;
mod forward;
mod functions;
mod isa;
mod mask;
mod math;
mod outlet;
mod partial;
mod simd;
mod softmax;
mod storage;
mod stored;
mod stream;
mod subnormals;
mod tile;
mod transpose;
mod workers;

pub(crate) use backward::{Backward, Wanted};
pub(crate) use call::Call;
pub(crate) use floats::zeros;
pub(crate) use forward::Forward;
pub(crate) use isa::Isa;
pub(crate) use partial::conclude;
use workers::{Aligned, Workers};

use crate::Result;

/// A rank's compute threads, and the memory that they reuse from call to call.
pub(crate) struct Cpu {
    pub(crate) isa: Isa,
    /// The most tiles in a unit that the decode kernel takes.
    pub(crate) decode_tiles: usize,
    workers: Workers,
    state: Aligned,
    /// The results of the decode kernel's tasks.
    partials: Aligned,
}

impl Cpu {
    pub(crate) fn new(isa: Isa, threads: usize) -> Result<Self> {
        let (state, partials) = Default::default();
        Ok(Self {
            isa,
            decode_tiles: decode::TILES,
            workers: Workers::new(threads)?,
            state,
            partials,
        })
    }
}
