//! Keys and values that are kept from call to call, sharded over the ranks.

mod append;
mod config;
mod pages;
mod state;

pub(crate) use append::{Append, CacheLayer};
pub use config::CacheConfig;
pub(crate) use state::CacheState;
