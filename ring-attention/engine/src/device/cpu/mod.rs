//! The CPU, and its fused kernel.
//!
//! Queries lie in the vector lanes. A tile of queries is transposed and scaled once; keys and
//! values are then broadcast an element at a time, so row maxima, sums and masks never have to
//! combine lanes. The query heads that share a K/V head share a tile. Where they fill only a few
//! tiles, as in decoding, the [`decode`] kernel takes over. The [`products`] are in f32, or on a
//! matrix [`unit`](mod@unit) for bf16.
//!
//! The work is cut up as follows.
//!
//! | Term | Meaning |
//! | --- | --- |
//! | K/V head | One pair of a batch entry and a K/V head, with all the query heads that use it. |
//! | head chunk | The K/V heads that go round the ring together. |
//! | K/V block | A head chunk's keys and values at one ring step. |
//! | tile | As many queries of one K/V head as two vectors have lanes. |
//! | Q block | Neighbouring tiles that go through a K/V block together. |
//! | key chunk | The keys that a Q block takes at a time, so that they stay in the cache. |
//! | (Q, KV) block | Some tiles and some keys, which are one task of the backward pass. |

// Only x86-64 has a matrix unit.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused_imports))]
mod arithmetic;
mod backward;
mod bias;
mod blocking;
mod buffer;
mod decode;
#[cfg(target_arch = "x86_64")]
mod decode_integers;
mod decode_part;
mod decode_products;
mod epilogue;
mod floats;
mod forward;
mod functions;
mod head_array;
mod host;
mod isa;
mod mask;
mod mask_builder;
mod math;
mod merge;
mod params;
pub(crate) mod peak;
mod prefetch;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
mod products;
mod q_block;
mod qk_block;
mod quantize;
mod row_state;
mod score_options;
mod shared_rows;
mod simd;
mod softmax;
mod stored;
mod subnormals;
mod tile;
mod tile_ranges;
mod transpose;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
mod unit;
mod workers;

pub(crate) use host::Kernels;
#[cfg(test)]
pub(crate) use {arithmetic::Unit, host::UnitChoice, isa::Isa};
pub use {buffer::HostBuffer, host::Cpu};
