//! What runs on the device.
//!
//! A cube of threads owns some rows, queries or keys, and sweeps over the other kind a tile at a
//! time: it multiplies its rows by the tile, turns the products into weights, and adds the weighted
//! rows of the tile to its sums. Only [`products`] and [`sums`] differ with matrix units.
//!
//! The words are CubeCL's: a *cube* is CUDA's thread block, and a *plane* is its warp. A *square* is
//! one operand of a matrix unit, such as 16 × 16, and a *fragment* is the registers that hold it.
//!
//! Only loops over registers are unrolled here. CubeCL is slow to compile long kernels, and drivers
//! unroll the rest as they see fit.

// CubeCL's subset of Rust has no iterators over arrays, and takes each buffer as an argument. Its
// macros make items that are `pub`.
#![allow(clippy::needless_range_loop, clippy::too_many_arguments, unreachable_pub)]

pub(super) mod arrays;
pub(super) mod attend;
pub(super) mod block;
pub(super) mod differentiate;
mod products;
pub(super) mod quantized;
pub(super) mod rows;
pub(super) mod scores;
mod squares;
pub(super) mod strides;
mod sums;
mod sweep;
mod tile;
