//! Tests of the whole engine, against plain attention in f64.

mod api;
mod array;
mod backward;
mod cache;
mod case;
mod choices;
#[cfg(feature = "cuda-kernels")]
mod cuda;
#[cfg(all(feature = "cuda-kernels", feature = "nccl"))]
mod cuda_routes;
mod defaults;
mod device;
mod dropout;
mod edges;
mod forecasts;
#[cfg(feature = "wgpu")]
mod gpu;
#[cfg(any(feature = "cuda-kernels", feature = "wgpu"))]
mod gpu_suite;
#[cfg(feature = "cuda-kernels")]
mod hopper;
mod masks;
mod numbers;
mod placed;
mod plans;
mod portable;
pub(crate) mod random;
mod reference;
mod server;
mod serving;
mod units;
mod views;

use proptest::{prelude::ProptestConfig, test_runner::RngSeed};

/// So many seeded cases, unless `PROPTEST_CASES` or `PROPTEST_RNG_SEED` ask for others.
pub(crate) fn seeded(cases: u32) -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..Default::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
