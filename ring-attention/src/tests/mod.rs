//! Tests of the stages together, against plain attention in f64.

mod api;
mod array;
mod backward;
mod case;
mod device;
mod dropout;
mod edges;
mod plans;
mod random;
mod reference;

use proptest::{prelude::ProptestConfig, test_runner::RngSeed};

/// Seeded, unless `PROPTEST_RNG_SEED` asks for other cases.
fn seeded(cases: u32) -> ProptestConfig {
    let mut config = ProptestConfig { cases, failure_persistence: None, ..Default::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
