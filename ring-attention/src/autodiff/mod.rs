//! Attention in Burn's graph.

mod backward;
mod op;
mod probes;
mod record;
mod tape;

pub(crate) use record::{Differentiable, untracked};
pub(crate) use tape::{Results, Tape};
