//! Safetensors files, as people save them.

mod destination;
mod header;
mod input;
mod names;
mod order;
mod output;
mod shapes;
mod stamp;
mod store;

pub(crate) use input::Input;
pub(crate) use order::Order;
pub(crate) use output::{Entry, Output};
