//! Reading safetensors files as people save them, and writing files whole or not at all.

mod destination;
mod header;
mod input;
mod masks;
mod names;
mod output;
mod shapes;
mod stamp;
mod store;

pub(crate) use destination::{Destination, InUse};
pub(crate) use input::Input;
pub(crate) use output::{Entry, Output};
