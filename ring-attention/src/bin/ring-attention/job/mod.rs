//! One rank's tensors, and the calls that `run` and `bench` make on them.

mod baseline;
mod calls;
mod resident;
mod results;

pub(crate) use baseline::Baseline;
pub(crate) use calls::load;
pub(crate) use results::{Computed, Job, NamedResult, Ran, Results};
