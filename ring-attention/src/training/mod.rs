//! What a model needs around attention to train on a split sequence.

mod accumulator;
mod gradients;
mod layer;
mod loss;
mod parameters;
mod rotary;

pub use accumulator::{Accumulated, Accumulator};
pub use layer::{SelfAttention, SelfAttentionConfig};
pub use loss::{Loss, NextTokens};
