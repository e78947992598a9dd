//! A job as the program knows it, wherever its numbers come from.

mod description;
mod operand;
mod positions;
mod source;

pub(crate) use description::{Masks, Problem};
pub(crate) use operand::{Operand, Spec};
pub(crate) use positions::Positions;
pub(crate) use source::{CHUNK, Selection, Source};
