//! Carrying out a plan: the one loop that overlaps transfers with compute, and the exchanges around it.

mod accumulator;
mod all_to_all;
mod buffer_pool;
mod counters;
mod executor;
mod head_chunk;
mod link;
mod pass_q;

pub(crate) use all_to_all::{AllToAll, HeadSplit, spans};
pub(crate) use buffer_pool::BufferPool;
pub(crate) use counters::Counters;
pub use counters::Stats;
pub(crate) use executor::Executor;
pub(crate) use head_chunk::OwnKeys;
pub(crate) use link::{Incoming, Link, Outgoing};
pub(crate) use pass_q::QueryExchange;
