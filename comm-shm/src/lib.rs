//! A [`comm_core`] backend for ranks that are threads of one process.
//!
//! A payload that is handed over, as by `isend`, reaches its receiver with no copy.
//!
//! ```
//! use comm_core::{CommResult, Communicator, TensorData};
//! use comm_shm::SharedMemoryGroup;
//!
//! let ranks = SharedMemoryGroup::new(4)?.into_comms().into_iter().map(|comm| {
//!     std::thread::spawn(move || comm.send_recv(&TensorData::from([comm.rank() as i32])))
//! });
//! let ranks: Vec<_> = ranks.collect();
//! let received = ranks.into_iter().map(|rank| rank.join().unwrap());
//! assert_eq!(received.collect::<CommResult<Vec<_>>>()?[0], TensorData::from([3]));
//! # Ok::<(), comm_core::CommError>(())
//! ```

mod threads;

use comm_core::{CommError, CommResult, Communicator, Group, Limits};

/// The most ranks in one process.
const MAX_RANKS: usize = 4096;

/// The ranks of a new job within this process.
#[derive(Debug)]
pub struct SharedMemoryGroup {
    comms: Vec<SharedMemoryComm>,
}

impl SharedMemoryGroup {
    /// A job of 1 to 4,096 ranks, with the default limits.
    pub fn new(world_size: usize) -> CommResult<Self> {
        Self::with_limits(world_size, Limits::default())
    }

    /// A job of 1 to 4,096 ranks.
    pub fn with_limits(world_size: usize, limits: Limits) -> CommResult<Self> {
        if !(1..=MAX_RANKS).contains(&world_size) {
            let text = format!("a group of threads has 1 to {MAX_RANKS} ranks, not {world_size}");
            return Err(CommError::InvalidConfig(text));
        }
        let comm = |transport| SharedMemoryComm { group: Group::new(transport, limits) };
        Ok(Self { comms: threads::connect(world_size, &limits).map(comm).collect() })
    }

    /// One communicator per rank, in rank order. Move each into its thread, so that the others are
    /// told when that thread ends or panics.
    pub fn into_comms(self) -> Vec<SharedMemoryComm> {
        self.comms
    }
}

/// One rank of a [`SharedMemoryGroup`].
#[derive(Debug)]
pub struct SharedMemoryComm {
    group: Group,
}

impl Communicator for SharedMemoryComm {
    fn group(&self) -> &Group {
        &self.group
    }
}
