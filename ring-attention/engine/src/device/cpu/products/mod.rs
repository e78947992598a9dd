//! The five matrix products of attention, and the packing of their operands.
//!
//! This is all that differs between f32 arithmetic and a matrix unit's. Scores, masks and the
//! softmax are f32 tiles of `[key][lane]` in both.

mod pairs;
mod rounded;
mod rounded_gradient;
mod traits;
mod widened;
mod widened_gradient;

pub(super) use rounded::Rounded;
pub(super) use traits::{KvGradient, Products};
pub(super) use widened::Widened;
