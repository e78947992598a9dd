//! A [`comm_core`] backend for GPU memory, over NCCL. It has run against stand-ins for the CUDA
//! driver and NCCL, and never on a GPU.
//!
//! It builds with no CUDA installed, and loads the libraries at run time. It starts over any other
//! communicator, its side channel, which carries host memory and notices lost ranks. NCCL checks no
//! sizes or types, so the two ends of each transfer compare them there before NCCL is called.
//!
//! The device transfers of a [`Batch`](comm_core::Batch) are one NCCL group. They start when every
//! peer has posted its side and the rank's earlier batches are complete, so a send and a receive
//! that could wait on each other go in one batch.
//!
//! ```
//! use comm_core::{CommResult, Communicator, Reduction};
//! use comm_nccl::{NcclComm, cudarc::driver::CudaSlice};
//!
//! fn step(comm: &NcclComm, own: CudaSlice<f32>, spare: CudaSlice<f32>) -> CommResult<CudaSlice<f32>> {
//!     let (rank, ranks) = (comm.rank(), comm.world_size());
//!     let calls = comm.calls().send((rank + 1) % ranks, own).recv((rank + ranks - 1) % ranks, spare);
//!     let request = calls.end();
//!     // Compute here, while the data moves.
//!     let received = request.wait()?.remove(0);
//!     comm.all_reduce_device(received, Reduction::Sum).wait()
//! }
//!
//! match NcclComm::builder().probe() {
//!     Ok(found) => println!("{found}"),
//!     Err(error) => println!("no NCCL here: {error}"),
//! }
//! ```

mod api;
mod buffer;
mod builder;
mod calls;
mod in_flight;
mod native;
mod notes;
mod on_demand;
mod packing;
mod posting;
mod session;
mod settings;
mod start;
mod transport;
mod worker;

use std::sync::Arc;

pub use buffer::{DeviceBuffer, DeviceElement, OnAbort, StreamOrder};
pub use builder::NcclBuilder;
pub use calls::Calls;
use comm_core::{CommResult, Communicator, Group};
pub use cudarc;
use cudarc::driver::CudaContext;

/// One rank of a job on GPUs.
///
/// Closing it, or dropping the last of it and its subgroups, leaves the job, once the device has run
/// its [ordered](DeviceBuffer::ordered) transfers. It then waits ten seconds at most for NCCL.
#[derive(Clone, Debug)]
pub struct NcclComm {
    group: Group,
    context: Arc<CudaContext>,
    /// Which NCCL communicator has these ranks: the id of the subgroup that it was made for, or
    /// `None` for the first communicator.
    comm_id: Option<u64>,
}

impl NcclComm {
    /// [`NcclBuilder::over`] with the default settings.
    pub fn over(side: &dyn Communicator) -> CommResult<Self> {
        Self::builder().over(side)
    }

    /// The settings.
    pub fn builder() -> NcclBuilder {
        NcclBuilder::default()
    }

    /// The primary context of this rank's device, where its buffers must lie.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }
}

impl Communicator for NcclComm {
    fn group(&self) -> &Group {
        &self.group
    }
}
