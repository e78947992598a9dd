//! The cost model, and the choices that `Auto` makes by it.
//!
//! It is plain arithmetic on the mask, the shapes, the hosts and some stated rates, so every rank
//! makes the same choice with no message.

mod call_shape;
mod choice;
mod forecast;
mod model;
mod picture;
mod rates;
mod survey;
mod timeline;
mod traffic;

pub(crate) use call_shape::CallShape;
pub(super) use choice::choose_layout;
pub use forecast::Forecast;
pub(super) use model::Model;
pub(crate) use rates::Cluster;
pub use rates::Rates;
pub use traffic::RankForecast;
