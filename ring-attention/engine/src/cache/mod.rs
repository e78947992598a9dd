//! Keys and values that are kept from call to call, sharded over the ranks.
//!
//! Position p of every sequence is on rank p mod n. A *page* is 16 n neighbouring positions of one
//! sequence, so every rank has 16 rows of it. All ranks therefore keep the same books, and reach the
//! same verdict on a budget, without a message. Layers with the same window form a *group*, which has
//! one pool of page numbers and one page table for each sequence. Each layer has an array of rows in
//! which those numbers are places.
//!
//! Changes to the books touch no device. The copies that they imply wait for each layer's next call,
//! where they join its stream.

mod config;
mod group;
mod history;
mod layer;
mod ledger;
mod pool;
mod saving;
mod slots;
mod step;
mod step_plan;
mod store;
mod tokens;

pub use config::{CacheConfig, Window};
pub use saving::KeysAndValues;
pub(crate) use slots::Packing;
pub(crate) use step::{CacheLayer, CacheStep};
pub(crate) use step_plan::Apart;
pub(crate) use store::SharedStore;
pub use tokens::{SequenceId, Tokens};
