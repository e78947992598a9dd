//! Message passing between ranks: the traits, wire format and errors that every backend shares.
//!
//! Programs use a [`Communicator`], with the extension traits [`Slices`] and `Collectives`.
//! Backends implement the much smaller [`Transport`](transport::Transport).
//!
//! # The contract
//!
//! - Between two ranks of one [`Group`], messages are first in, first out.
//! - A tag is checked, not matched: the wrong one is an error. Independent streams of messages use
//!   separate groups. Barriers and collectives have a stream of their own.
//! - A posted transfer makes progress while the caller computes.
//! - A send of host memory completes without its receive, up to [`Limits::buffering`]. A send of
//!   device memory may wait for its receive, so transfers that depend on each other go in one
//!   [`Batch`].
//! - A failure ends the whole job: every pending and later call, on every rank, returns the first
//!   error that its rank saw. Arguments that are refused before anything is sent end nothing.
//!
//! ```
//! use comm_core::{Batch, Communicator, Group, Message};
//!
//! let comm = Group::solo();
//! let batch = Batch::new().send(0, Message::from_vec(vec![1.0f32, 2.0]).tagged(7)).recv(0, 7);
//! let request = comm.post(batch);
//! // Compute here, while the data moves.
//! let received = request.wait()?.remove(0);
//! assert_eq!(received.into_vec::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), comm_core::CommError>(())
//! ```

mod batch;
#[cfg(feature = "collectives")]
mod collectives;
#[cfg(feature = "conformance")]
pub mod conformance;
mod descriptor;
mod element;
mod error;
mod group;
mod limits;
mod loan;
mod memory;
mod message;
mod slices;
mod statistics;
#[cfg(feature = "burn")]
mod tensor;
#[cfg(feature = "testing")]
pub mod testing;
mod transfer;
pub mod transport;
pub mod wire;

pub use batch::Batch;
#[cfg(feature = "burn")]
pub use burn_std::TensorData;
#[cfg(feature = "collectives")]
pub use collectives::{Collectives, Reduction};
pub use descriptor::Descriptor;
pub use element::{Element, ElementType};
pub use error::{Cause, CommError, CommResult};
pub use group::{Communicator, Group, Request, interruptible};
pub use limits::Limits;
pub use memory::{Memory, Segment, segments};
pub use message::{Landing, Message};
pub use slices::Slices;
pub use statistics::{Call, Statistics, Traffic};
