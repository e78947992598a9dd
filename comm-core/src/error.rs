use std::{error::Error, fmt, ops::Deref, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The result of a call that communicates.
pub type CommResult<T> = Result<T, CommError>;

/// Why communication failed.
///
/// An error travels from the rank that met it to all the others, so its text names every rank by
/// number and never says "this rank".
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CommError {
    /// A setting or an argument cannot work.
    #[error("{0}")]
    InvalidConfig(String),

    /// An address could not be resolved, bound or reached.
    #[error("{}: {source}", endpoint(*peer, address))]
    ConnectionFailed {
        /// The rank at the address, or `None` for the address to listen on.
        peer: Option<usize>,
        /// The address, as it was given.
        address: String,
        /// What went wrong.
        source: Cause,
    },

    /// A message could not be sent.
    #[error("sending to rank {peer} failed: {source}")]
    SendFailed {
        /// The destination.
        peer: usize,
        /// What went wrong.
        source: Cause,
    },

    /// A message could not be received.
    #[error("receiving from rank {peer} failed: {source}")]
    RecvFailed {
        /// The sender.
        peer: usize,
        /// What went wrong.
        source: Cause,
    },

    /// A rank died, or left while another still needed it.
    #[error("rank {peer} {detail}")]
    Disconnected {
        /// The rank that is gone.
        peer: usize,
        /// How it went, and who noticed.
        detail: String,
    },

    /// Data does not fit the wire format, or bytes do not follow it.
    #[error("{0}")]
    Serialization(String),

    /// A rank stopped answering, never came, or was waited for past the deadline.
    #[error("{detail}")]
    Timeout {
        /// The rank that was waited for; the first, if there were several.
        peer: usize,
        /// Who waited for what, and how long.
        detail: String,
    },

    /// Two ranks disagree about a message or a call.
    #[error("rank {rank} expected {expected}, but rank {peer} gave {found}")]
    Mismatch {
        /// The rank that noticed.
        rank: usize,
        /// Its side.
        expected: String,
        /// The rank that it disagrees with.
        peer: usize,
        /// That rank's side.
        found: String,
    },

    /// A rank panicked, or called [`abort`](crate::Communicator::abort).
    #[error("rank {peer} gave up: {reason}")]
    Aborted {
        /// The rank that gave up.
        peer: usize,
        /// The reason that it gave.
        reason: String,
    },
}

fn endpoint(peer: Option<usize>, address: &str) -> String {
    match peer {
        Some(peer) => format!("cannot connect to rank {peer} at {address}"),
        None => format!("cannot listen on {address}"),
    }
}

impl CommError {
    pub(crate) fn left_before_receiving(peer: usize, sender: usize) -> Self {
        let detail = format!("left before it received a message from rank {sender}");
        Self::Disconnected { peer, detail }
    }

    pub(crate) fn left_before_sending(peer: usize, receiver: usize) -> Self {
        let detail = format!("left while rank {receiver} waited for a message from it");
        Self::Disconnected { peer, detail }
    }

    /// The rank that the error blames, if it blames one.
    pub fn peer(&self) -> Option<usize> {
        match self {
            Self::InvalidConfig(_) | Self::Serialization(_) => None,
            Self::ConnectionFailed { peer, .. } => *peer,
            Self::SendFailed { peer, .. }
            | Self::RecvFailed { peer, .. }
            | Self::Disconnected { peer, .. }
            | Self::Timeout { peer, .. }
            | Self::Mismatch { peer, .. }
            | Self::Aborted { peer, .. } => Some(*peer),
        }
    }
}

/// The source of a [`CommError`]. It keeps its type on the rank where it arose, and reaches the
/// other ranks as text.
#[derive(Clone, Debug)]
pub struct Cause(Arc<dyn Error + Send + Sync>);

impl Cause {
    /// Wraps an error or a text.
    pub fn new(source: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self(source.into().into())
    }
}

impl Deref for Cause {
    type Target = dyn Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Serialize for Cause {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_string().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Cause {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::new)
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;
    use crate::wire::control;

    #[test]
    fn an_error_keeps_its_source_here_and_its_text_elsewhere() {
        let source = Cause::new(io::Error::from(io::ErrorKind::BrokenPipe));
        let error = CommError::SendFailed { peer: 3, source };
        let kept = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!(kept.kind(), io::ErrorKind::BrokenPipe);

        let copy: CommError = control::decode(&control::encode(&error).unwrap()).unwrap();
        assert_eq!(copy.to_string(), "sending to rank 3 failed: broken pipe");
        assert_eq!(copy.peer(), Some(3));
    }
}
