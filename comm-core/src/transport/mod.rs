//! What a backend implements, and the parts that backends share.
//!
//! A backend is a [`Transport`] wrapped in a [`Group`](crate::Group). If its ranks share an address
//! space, an [`Inbox`] does nearly all its work. If it carries streams of bytes, a
//! [`Session`](crate::wire::Session) speaks to each peer, and a [`Pump`] drives them.

mod pump;
mod side;

pub use pump::{Alarm, Engine, Pump};
pub use side::Side;

pub use crate::{
    group::{Deadline, Transport},
    transfer::{Completion, Inbox, Incoming, Outgoing, Stream, Transfer, defer_wakes},
};
