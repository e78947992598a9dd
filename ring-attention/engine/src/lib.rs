//! Exact attention over a sequence that is split among ranks, on plain memory.
//!
//! This is the engine beneath the crate `ring-attention`, and knows no tensor framework. A call
//! borrows [`View`]s of its inputs, with any strides, and writes into the caller's memory. The
//! backward pass is a function of the [`Saved`] state that the forward pass returns: there is no tape.
//!
//! ```
//! use ring_attention_engine::{Forward, Inputs, Rank, Sequence, View, ViewMut};
//!
//! // Joins the launcher's job, if there is one.
//! let rank = Rank::builder().build()?;
//! let attention = rank.prepare(Sequence::new(3).causal())?;
//!
//! // [batch, heads, tokens, head size], for this rank's tokens only.
//! let shape = [1, 1, 3, 1];
//! let (zeros, values) = ([0.0f32; 3], [1.0f32, 2.0, 3.0]);
//! let [q, k, v] = [&zeros, &zeros, &values].map(|x| View::from_slice(x, shape));
//! let (mut out, mut lse) = ([0.0f32; 3], [0.0f32; 3]);
//! attention.forward(Forward::new(
//!     rank.cpu(),
//!     Inputs::new(q, k, v),
//!     ViewMut::from_slice(&mut out, shape),
//!     ViewMut::from_slice(&mut lse, shape),
//! ))?;
//! assert_eq!(out, [1.0, 1.5, 2.0]);
//! # Ok::<(), ring_attention_engine::Error>(())
//! ```

// A module imports only from those above it in this list, which `cargo xtask ci` checks.
mod error;

mod spec;

mod plan;

mod device;

mod exec;

mod cache;

mod job;

#[cfg(test)]
mod tests;

pub use cache::{CacheConfig, KeysAndValues, SequenceId, Tokens, Window};
pub use comm_core::{self, ElementType};
#[cfg(feature = "cubecl")]
pub use cubecl;
#[cfg(feature = "wgpu")]
pub use device::cubecl::{Gpu, GpuBuffer};
#[cfg(feature = "cuda-kernels")]
pub use device::cuda::{Cuda, CudaBuffer};
pub use device::{
    Device, Strided, View, ViewMut,
    cpu::{Cpu, HostBuffer},
};
pub use error::{Error, Result};
pub use exec::Stats;
pub use job::{
    Attention, Backend, Backward, Builder, Cache, Forward, Gradients, Import, Inputs, Outcome,
    PanicGuard, Rank, SOFTMAX_COLUMNS, Saved, Side, TokenSlice,
};
pub use plan::{Forecast, RankForecast, Rates};
pub use spec::{
    Branch, Dimensions, Layout, Pattern, Quantization, Rectangle, ScoreOptions, Sequence, Strategy,
    Wanted, Workload,
};

/// What this project's own fronts share with the engine. It may change in any release.
#[doc(hidden)]
pub mod support {
    #[cfg(feature = "cubecl")]
    pub use crate::device::cubecl_runtime::{failure as gpu_failure, wait as wait_for_gpu};
    pub use crate::{
        device::cpu::peak::{fma_peak, product_peak, read_bandwidth},
        error::zeroed,
        require,
        spec::{fingerprint, reference},
    };
}
