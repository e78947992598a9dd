//! The calls that `bench-comm` times, and the check of what each leaves behind.

use clap::ValueEnum;
use ring_attention::comm_core::{Collectives, CommResult, Communicator, Group, Reduction, Slices};

use crate::failure::{Failure, Result};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Operation {
    /// Each rank sends the bytes to the next, while it receives as many from the previous
    SendRecv,
    Barrier,
    AllReduce,
    /// Of a buffer of that size, of which each rank has a share
    AllGather,
    /// Of a buffer of that size, of which each rank gets a share
    ReduceScatter,
    /// From rank 0
    Broadcast,
    /// Each rank shares the bytes out among all
    AllToAll,
}

/// One rank's buffers for an operation of one size.
pub(super) struct Work<'a> {
    comm: &'a Group,
    operation: Operation,
    /// How many of the values are each rank's share.
    counts: Vec<usize>,
    values: Vec<f32>,
    received: Vec<f32>,
    parts: Vec<Vec<f32>>,
}

/// A whole number, small enough for sums of them to be exact.
fn value(rank: usize, index: usize) -> f32 {
    (index % 251 + rank % 13) as f32
}

impl<'a> Work<'a> {
    pub(super) fn new(comm: &'a Group, operation: Operation, bytes: usize) -> Result<Self> {
        let (length, ranks) = (bytes / size_of::<f32>(), comm.world_size());
        let zeros = |length| {
            bytemuck::try_zeroed_vec(length)
                .map_err(|()| Failure::other(format!("there is no memory for {bytes} bytes")))
        };
        let received = zeros(if operation == Operation::SendRecv { length } else { 0 })?;
        let counts = (0..ranks).map(|r| length / ranks + usize::from(r < length % ranks)).collect();
        let mut work =
            Self { comm, operation, counts, values: zeros(length)?, received, parts: Vec::new() };
        work.fill();
        Ok(work)
    }

    fn start_of(&self, rank: usize) -> usize {
        self.counts[..rank].iter().sum()
    }

    fn fill(&mut self) {
        let rank = self.comm.rank();
        self.values.iter_mut().enumerate().for_each(|(index, own)| *own = value(rank, index));
        self.received.fill(-1.0);
        if self.operation == Operation::AllToAll {
            let part = |to: usize| self.values[self.start_of(to)..][..self.counts[to]].to_vec();
            self.parts = (0..self.counts.len()).map(part).collect();
        }
    }

    pub(super) fn call(&mut self) -> CommResult<()> {
        let Self { comm, values, counts, .. } = self;
        let (rank, last) = (comm.rank(), counts.len() - 1);
        match self.operation {
            Operation::SendRecv => {
                let next = if rank == last { 0 } else { rank + 1 };
                let previous = rank.checked_sub(1).unwrap_or(last);
                comm.send_recv_slices(next, values, previous, &mut self.received)?;
            }
            Operation::Barrier => comm.barrier()?,
            Operation::AllReduce => comm.all_reduce(values, Reduction::Sum)?,
            Operation::AllGather => comm.all_gather_in_place(values, counts)?,
            Operation::ReduceScatter => {
                comm.reduce_scatter(values, counts, Reduction::Sum)?;
            }
            Operation::Broadcast => *values = comm.broadcast(std::mem::take(values), 0)?,
            Operation::AllToAll => self.parts = comm.all_to_all(std::mem::take(&mut self.parts))?,
        }
        Ok(())
    }

    /// Makes one more call, on fresh values, and compares its result with the right one.
    pub(super) fn check(&mut self) -> Result<()> {
        self.fill();
        self.call()?;
        let (rank, ranks) = (self.comm.rank(), self.counts.len());
        let share = |rank: usize| self.start_of(rank)..self.start_of(rank + 1);
        let from = |rank: usize| move |index| value(rank, index);
        let sum = |index| (0..ranks).map(|rank| value(rank, index)).sum::<f32>();
        let (all, values) = (0..self.values.len(), self.values.iter().copied());
        let right = match self.operation {
            Operation::Barrier => true,
            Operation::SendRecv => {
                self.received.iter().copied().eq(all.map(from((rank + ranks - 1) % ranks)))
            }
            Operation::AllReduce => values.eq(all.map(sum)),
            Operation::AllGather => values.eq((0..ranks).flat_map(|r| share(r).map(from(r)))),
            Operation::ReduceScatter => {
                self.values[share(rank)].iter().copied().eq(share(rank).map(sum))
            }
            Operation::Broadcast => values.eq(all.map(from(0))),
            Operation::AllToAll => self
                .parts
                .concat()
                .into_iter()
                .eq((0..ranks).flat_map(|r| share(rank).map(from(r)))),
        };
        if right { Ok(()) } else { Err(Failure::other(format!("rank {rank} received wrong data"))) }
    }
}
