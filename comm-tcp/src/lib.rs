//! A [`comm_core`] backend over TCP, for ranks on one host or many.
//!
//! Ranks start in any order and meet at rank 0, which hands out all the addresses. After that no
//! rank is special. A thread per rank moves data while the caller computes, and exchanges
//! heartbeats with a few peers, so a rank that dies or freezes is an error on every other.
//!
//! Every link is authenticated and encrypted, by the Noise protocol. Its key comes from the job's
//! [secret](TcpBuilder::secret), or else from a file that only the user can read.
//!
//! ```
//! use comm_core::{Communicator, TensorData};
//! use comm_tcp::TcpComm;
//!
//! // One `host:port` per rank, the same list on each. Only rank 0 needs a known port.
//! let addresses = vec!["127.0.0.1:0".to_string()];
//! let comm = TcpComm::connect(addresses, 0)?;
//! assert_eq!(comm.send_recv(&TensorData::from([1, 2]))?, TensorData::from([1, 2]));
//! # Ok::<(), comm_core::CommError>(())
//! ```

mod acceptor;
mod address;
mod builder;
mod clock;
mod engine;
mod fork;
mod key_file;
mod launch;
mod link;
mod local;
mod open_files;
mod protocol;
mod random;
mod reactor;
mod rendezvous;
mod secure;
mod settings;
mod transport;

pub use builder::TcpBuilder;
use comm_core::{CommResult, Communicator, Group};
pub use launch::Launch;
pub use local::{ChildFailure, LocalProcesses, StartError};
pub use settings::KeySource;

/// One rank of a job over TCP.
///
/// Dropping it leaves the job: it waits, for the timeout at most, until the peers have what it
/// sent.
#[derive(Debug)]
pub struct TcpComm {
    group: Group,
}

impl TcpComm {
    /// [`TcpBuilder::connect`] with the default settings.
    pub fn connect(addresses: Vec<String>, rank: usize) -> CommResult<Self> {
        Self::builder().connect(&addresses, rank)
    }

    /// Settings, and the other ways to form a job.
    pub fn builder() -> TcpBuilder {
        TcpBuilder::default()
    }
}

impl Communicator for TcpComm {
    fn group(&self) -> &Group {
        &self.group
    }
}
