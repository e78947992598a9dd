//! Runs a decoded kernel, one warp at a time, and looks for what a card leaves undefined.

mod barriers;
mod block;
mod clock;
mod copies;
mod global;
mod grid;
mod history;
mod kernel;
mod mbarriers;
mod ordering;
mod products;
mod registers;
mod settings;
mod shared;
mod spaces;
mod tensor_map;
mod warp;

pub(crate) use barriers::Tally;
pub(crate) use clock::{Access, Agent};
pub(crate) use copies::Piece;
pub(crate) use grid::{Counts, Launch, Outcome, run};
pub(crate) use history::Manner;
pub(crate) use kernel::{Flow, Guard, Kernel, Preset, Run, Source, Step};
pub(crate) use ordering::Order;
pub(crate) use products::Watch;
pub(crate) use registers::{ALL, LANES, Lanes, Slot, Value, each, lanewise};
pub(crate) use settings::Settings;
pub(crate) use shared::{SHARED_START, swizzled};
pub(crate) use spaces::Space;
pub(crate) use tensor_map::TensorMap;
pub(crate) use warp::Context;
