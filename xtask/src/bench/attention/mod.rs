//! Attention: beside other engines, beside the machine's limits, and beside itself.

pub(super) mod decoding;
pub(super) mod engines;
pub(super) mod gpu;
mod job;
pub(super) mod kernel;
mod limits;
mod link;
pub(super) mod masks;
mod peer;
mod plot;
pub(super) mod pytorch;
pub(super) mod targets;
mod turns;
pub(super) mod views;
