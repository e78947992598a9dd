//! Safetensors files, as people save them.

mod header;
mod input;
mod order;
mod output;
mod store;

pub(crate) use input::Input;
pub(crate) use order::Order;
pub(crate) use output::{Entry, Output};
