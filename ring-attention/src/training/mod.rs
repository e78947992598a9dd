//! What a model needs around attention to train on a split sequence.

mod layer;
mod loss;
mod parameters;

pub use layer::{SelfAttention, SelfAttentionConfig};
pub use loss::{Loss, NextTokens};
