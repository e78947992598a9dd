//! The calls of `bench-comm` on buffers in GPU memory.

use std::sync::Arc;

use comm_nccl::{
    NcclComm,
    cudarc::driver::{CudaSlice, DriverError},
};
use ring_attention_engine::comm_core::{Communicator, Reduction};

use super::operations::{Buffers, Operation, Place};
use crate::failure::{Failure, Result};

pub(super) struct Gpu {
    comm: NcclComm,
    /// What a rank sends to, and receives from, each of its peers; or else the one buffer of a collective.
    sent: Vec<Arc<CudaSlice<f32>>>,
    received: Vec<CudaSlice<f32>>,
}

fn failed(error: DriverError) -> Failure {
    Failure::other(format!("the GPU failed: {error}"))
}

impl Gpu {
    pub(super) fn new(comm: &dyn Communicator) -> Result<Self> {
        Ok(Self { comm: NcclComm::over(comm)?, sent: Vec::new(), received: Vec::new() })
    }
}

impl Place for Gpu {
    fn load(&mut self, operation: Operation, host: &Buffers) -> Result<()> {
        let stream = self.comm.context().default_stream();
        // The driver has no allocation of no bytes.
        let upload = |values: &Vec<f32>| {
            if values.is_empty() { stream.null() } else { stream.clone_htod(values) }
                .map_err(failed)
        };
        let own = &host.parts.get(self.comm.rank());
        let (sent, received): (Vec<_>, Vec<_>) = match operation {
            Operation::SendRecv => (vec![&host.values], vec![&host.received]),
            Operation::AllToAll => {
                (host.parts.iter().collect(), host.parts.iter().flat_map(|_| *own).collect())
            }
            _ => (Vec::new(), vec![&host.values]),
        };
        self.sent =
            sent.into_iter().map(|values| upload(values).map(Arc::new)).collect::<Result<_>>()?;
        self.received = received.into_iter().map(upload).collect::<Result<_>>()?;
        Ok(())
    }

    fn call(&mut self, operation: Operation, _: &mut Buffers) -> Result<()> {
        let (comm, mut buffers) = (&self.comm, std::mem::take(&mut self.received));
        let (rank, ranks) = (comm.rank(), comm.world_size());
        self.received = match operation {
            Operation::Barrier => comm.barrier().map(|()| buffers)?,
            Operation::SendRecv => {
                let calls = comm.calls().send((rank + 1) % ranks, self.sent[0].clone());
                calls.recv((rank + ranks - 1) % ranks, buffers.remove(0)).end().wait()?
            }
            Operation::AllToAll => {
                let pairs = self.sent.iter().cloned().zip(buffers).enumerate();
                let calls = pairs.fold(comm.calls(), |c, (peer, (sent, buffer))| {
                    c.send(peer, sent).recv(peer, buffer)
                });
                calls.end().wait()?
            }
            Operation::AllReduce => {
                vec![comm.all_reduce_device(buffers.remove(0), Reduction::Sum).wait()?]
            }
            Operation::AllGather => vec![comm.all_gather_device(buffers.remove(0)).wait()?],
            Operation::ReduceScatter => {
                vec![comm.reduce_scatter_device(buffers.remove(0), Reduction::Sum).wait()?]
            }
            Operation::Broadcast => vec![comm.broadcast_device(buffers.remove(0), 0).wait()?],
        };
        Ok(())
    }

    fn unload(&mut self, operation: Operation, host: &mut Buffers) -> Result<()> {
        let stream = self.comm.context().default_stream();
        let download = |slice: &CudaSlice<f32>| {
            if slice.is_empty() { Ok(Vec::new()) } else { stream.clone_dtoh(slice) }
        };
        let mut all = self
            .received
            .iter()
            .map(download)
            .collect::<std::result::Result<Vec<_>, _>>()
            .map_err(failed)?;
        stream.synchronize().map_err(failed)?;
        match operation {
            Operation::SendRecv => host.received = all.remove(0),
            Operation::AllToAll => host.parts = all,
            _ => host.values = all.remove(0),
        }
        Ok(())
    }

    fn algorithm(&self, _: Operation) -> &'static str {
        "nccl"
    }
}
