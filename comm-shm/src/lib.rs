//! A [`comm_core`] backend for the ranks of one host.
//!
//! A [`SharedMemoryGroup`] is threads of one process. A payload that is handed over, as by `isend`,
//! reaches its receiver with no copy. [`SharedMemoryComm::over`] joins processes, on Linux.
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

#[cfg(target_os = "linux")]
mod processes;
mod scope;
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

/// One rank of a [`SharedMemoryGroup`], or of a job of processes that share memory.
#[derive(Debug)]
pub struct SharedMemoryComm {
    group: Group,
}

impl SharedMemoryComm {
    /// A new group of the ranks of `side`, which all call this together. Those on one host exchange
    /// through shared memory, which has no name and which no other user can read. `side` carries
    /// the rest, and notices ranks that are lost.
    ///
    /// Ranks count as on one host if they have the same kernel, network namespace and user; 1,024
    /// at most. If a rank cannot share memory, as on other systems than Linux, every rank gets an
    /// [`InvalidConfig`](CommError::InvalidConfig), and `side` is still good.
    pub fn over(side: &dyn Communicator) -> CommResult<Self> {
        #[cfg(target_os = "linux")]
        return Ok(Self { group: processes::connect(side.group())? });
        #[cfg(not(target_os = "linux"))]
        Err(CommError::InvalidConfig(format!(
            "rank {} cannot share memory with other processes: that needs Linux",
            side.rank()
        )))
    }
}

impl Communicator for SharedMemoryComm {
    fn group(&self) -> &Group {
        &self.group
    }
}
