//! The CPU, and its fused kernel.
//!
//! Queries lie in the vector lanes. A tile of queries is transposed and scaled once; keys and values
//! are then broadcast an element at a time, and row maxima, sums and masks are plain vertical
//! operations. The query heads that share a K/V head share a tile. Where they fill only a few tiles,
//! as in decoding, a kernel of [another shape](decode) takes over.

mod backward;
mod bias;
mod blocking;
mod decode;
mod decode_products;
mod epilogue;
mod floats;
mod forward;
mod functions;
mod host;
mod isa;
mod kv_gradients;
mod mask;
mod math;
mod merge;
mod params;
mod prefetch;
mod q_block;
mod qk_block;
mod row_state;
mod score_options;
mod shared_rows;
mod simd;
mod softmax;
mod stored;
mod subnormals;
mod tile;
mod transpose;
mod workers;

pub use host::{Cpu, HostBuffer};
#[cfg(test)]
pub(crate) use isa::Isa;
