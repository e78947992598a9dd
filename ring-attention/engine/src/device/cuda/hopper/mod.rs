//! The kernels for compute capability 9.0, which take the place of the two main general ones where they
//! can. The CUDA C++ is in `code`, and docs/hopper.md explains it.

mod check;
mod launch;
mod maps;
mod trial;
mod variant;

pub(super) use variant::Hopper;

use super::{Capability, kernels::Pass};
use crate::{
    device::{Goal, Params},
    error::Result,
    spec::Precision,
};

/// No other has these instructions, not even a later one.
const CAPABILITY: Capability = Capability { major: 9, minor: 0 };
/// The kernels apply the scale after they have found a row's largest product, and divide by it.
const SCALES: std::ops::RangeInclusive<f32> = 1e-18..=1e18;
/// Sweeps over more keys than this are worth splitting, which only the general kernel does.
const SPLIT_KEYS: usize = 1024;

impl Hopper {
    /// The kernels for a pass, if they can take it and have passed their check on this GPU.
    ///
    /// With gradients, the choice follows from nothing in which the two passes of a call may differ.
    pub(super) fn choose(pass: &Pass, goal: Goal) -> Result<Option<Self>> {
        let trains = goal == Goal::Training;
        if pass.cuda.tuning("hopper") == Some(0) || !can_take(pass) || !(trains || pays(pass)) {
            return Ok(None);
        }
        let hopper = Self::new(pass)?;
        Ok(check::has_passed(pass.cuda, hopper, trains)?.then_some(hopper))
    }
}

fn can_take(pass: &Pass) -> bool {
    let params @ Params { dims, precision, scores, .. } = &pass.params;
    pass.cuda.properties().capability == CAPABILITY
        && *precision != Precision::F32
        && matches!([dims.head_dim, dims.value_dim], [64, 64] | [128, 128])
        && SCALES.contains(&scores.scale)
        && !params.use_positions()
        && !params.is_cached
}

/// Whether the queries would fill one warpgroup's half of a tile, and with many keys half of the GPU.
fn pays(pass: &Pass) -> bool {
    let dims = pass.params.dims;
    let tasks = dims.all_kv_heads() * pass.head_rows().div_ceil(Hopper::ROWS);
    pass.head_rows() > Hopper::ROWS / 2
        && (dims.keys <= SPLIT_KEYS || 2 * tasks >= pass.multiprocessors())
}
