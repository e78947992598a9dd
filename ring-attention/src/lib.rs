//! Exact attention over a sequence that is split among ranks, for [Burn](burn).
//!
//! Each rank keeps its queries. The keys and values rotate through the ranks while they compute,
//! and the result and its gradients are those of attention over the whole sequence, to rounding.
//! Other [strategies](Strategy) are chosen where they are faster, and a sharded [`Cache`] serves
//! decoding.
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

mod attention;
mod autodiff;
mod builder;
mod cache;
mod call;
mod cost;
mod dimensions;
mod error;
mod executor;
mod interval;
mod kernel;
mod layout;
mod mask;
mod plan;
mod processor;
mod ring;
mod scores;
mod seeds;
mod sequence;
mod sharding;
mod split;
mod strategy;
mod tensor;
#[cfg(test)]
mod tests;
mod training;

pub use attention::{Attention, Output};
pub use builder::{Backend, Builder};
pub use cache::{Cache, CacheConfig};
pub use comm_core;
pub use cost::{Forecast, RankForecast, Rates, Workload};
pub use dimensions::Dimensions;
pub use error::{Error, Result};
pub use layout::Layout;
pub use processor::check_device;
pub use ring::{RingAttention, Stats};
pub use scores::Scores;
pub use sequence::Sequence;
pub use strategy::Strategy;
pub use training::{Loss, NextTokens, SelfAttention, SelfAttentionConfig};
