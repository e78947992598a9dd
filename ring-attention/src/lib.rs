//! Exact attention over a sequence that is split among ranks, for [Burn](burn).
//!
//! Each rank keeps its queries. The keys and values rotate through the ranks while they compute,
//! and the result and its gradients are those of attention over the whole sequence, to rounding.
//! Other [strategies](Strategy) are chosen where they are faster, and a sharded [`Cache`] serves
//! decoding. This crate lends Burn's tensors to [`ring_attention_engine`], which does the work.
//!
//! ```
//! use burn::tensor::{Device, Distribution, Tensor};
//! use ring_attention::{Backend, RingAttention, Sequence};
//!
//! // Joins the launcher's job, if there is one.
//! let ring = RingAttention::builder().backend(Backend::Auto).build()?;
//! let attention = ring.prepare(Sequence::new(100).causal().window(32))?;
//!
//! // [batch, heads, tokens, head size], for this rank's tokens only.
//! let tokens = attention.positions().len();
//! let random = |heads| Tensor::random([1, heads, tokens, 64], Distribution::Default, &Device::flex());
//! let out = attention.forward(random(8), random(2), random(2))?;
//!
//! assert_eq!(attention.gather(out, 2)?.dims(), [1, 8, 100, 64]);
//! # Ok::<(), ring_attention::Error>(())
//! ```

// A module imports only from those above it in this list, which `cargo xtask ci` checks.
mod device;

mod autodiff;

mod scores;

mod call;

mod attention;

mod sharding;

mod cache;

mod ring;

mod training;

#[cfg(test)]
mod tests;

pub use attention::Attention;
pub use cache::Cache;
pub use call::Output;
pub use comm_core;
pub use device::check_device;
pub use ring::{Builder, RingAttention};
pub use ring_attention_engine::{
    Backend, Branch, CacheConfig, Dimensions, Error, Forecast, Layout, Pattern, Quantization,
    RankForecast, Rates, Rectangle, Result, Sequence, SequenceId, Stats, Strategy, Tokens, Window,
    Workload,
};
pub use scores::Scores;
pub use training::{
    Accumulated, Accumulator, Loss, NextTokens, SelfAttention, SelfAttentionConfig,
};
