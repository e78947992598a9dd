//! The calls that `bench-comm` times, and the check of what each leaves behind.

use std::ops::Range;

use clap::ValueEnum;
use ring_attention_engine::comm_core::{Collectives, Communicator, Group, Reduction, Slices};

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

impl Operation {
    /// How many buffers of the given size a rank holds at most, with the messages in flight.
    pub(super) fn copies(self) -> f64 {
        match self {
            Self::Barrier => 0.0,
            Self::AllGather | Self::Broadcast => 1.0,
            Self::AllReduce | Self::ReduceScatter => 1.5,
            Self::SendRecv => 2.0,
            Self::AllToAll => 3.0,
        }
    }
}

/// One rank's values.
pub(super) struct Buffers {
    /// How many of the values are each rank's share.
    counts: Vec<usize>,
    pub(super) values: Vec<f32>,
    pub(super) received: Vec<f32>,
    pub(super) parts: Vec<Vec<f32>>,
}

/// The memory that the calls work on.
pub(super) trait Place {
    /// Takes the values from the host's buffers, if it has others.
    fn load(&mut self, _operation: Operation, _host: &Buffers) -> Result<()> {
        Ok(())
    }

    fn call(&mut self, operation: Operation, host: &mut Buffers) -> Result<()>;

    /// Gives the results back, likewise.
    fn unload(&mut self, _operation: Operation, _host: &mut Buffers) -> Result<()> {
        Ok(())
    }

    /// How the last call ran.
    fn algorithm(&self, operation: Operation) -> &'static str;
}

/// An operation of one size, on one rank.
pub(super) struct Work<'a> {
    rank: usize,
    place: &'a mut dyn Place,
    operation: Operation,
    host: Buffers,
}

/// A whole number, small enough for sums of them to be exact.
fn value(rank: usize, index: usize) -> f32 {
    (index % 251 + rank % 13) as f32
}

impl Place for Group {
    fn call(&mut self, operation: Operation, host: &mut Buffers) -> Result<()> {
        let Buffers { counts, values, received, parts } = host;
        let (rank, last) = (self.rank(), counts.len() - 1);
        match operation {
            Operation::SendRecv => {
                let next = if rank == last { 0 } else { rank + 1 };
                self.send_recv_slices(next, values, rank.checked_sub(1).unwrap_or(last), received)?;
            }
            Operation::Barrier => self.barrier()?,
            Operation::AllReduce => self.all_reduce(values, Reduction::Sum)?,
            Operation::AllGather => self.all_gather_in_place(values, counts)?,
            Operation::ReduceScatter => {
                self.reduce_scatter(values, counts, Reduction::Sum).map(drop)?
            }
            Operation::Broadcast => *values = self.broadcast(std::mem::take(values), 0)?,
            Operation::AllToAll => *parts = self.all_to_all(std::mem::take(parts))?,
        }
        Ok(())
    }

    fn algorithm(&self, operation: Operation) -> &'static str {
        let last = self.statistics().last.filter(|_| operation != Operation::SendRecv);
        last.map_or("direct", |call| call.algorithm)
    }
}

impl Buffers {
    fn share(&self, rank: usize) -> Range<usize> {
        let start = self.counts[..rank].iter().sum();
        start..start + self.counts[rank]
    }
}

impl<'a> Work<'a> {
    pub(super) fn new(
        comm: &Group,
        place: &'a mut dyn Place,
        operation: Operation,
        bytes: usize,
    ) -> Result<Self> {
        let (length, ranks) = (bytes / size_of::<f32>(), comm.world_size());
        let zeros = |length| {
            bytemuck::try_zeroed_vec(length)
                .map_err(|()| Failure::other(format!("there is no memory for {bytes} bytes")))
        };
        let received = zeros(if operation == Operation::SendRecv { length } else { 0 })?;
        let counts = (0..ranks).map(|r| length / ranks + usize::from(r < length % ranks)).collect();
        let host = Buffers { counts, values: zeros(length)?, received, parts: Vec::new() };
        let mut work = Self { rank: comm.rank(), place, operation, host };
        work.fill().map(|()| work)
    }

    fn fill(&mut self) -> Result<()> {
        let host = &mut self.host;
        host.values.iter_mut().enumerate().for_each(|(index, own)| *own = value(self.rank, index));
        host.received.fill(-1.0);
        if self.operation == Operation::AllToAll {
            host.parts =
                (0..host.counts.len()).map(|to| host.values[host.share(to)].to_vec()).collect();
        }
        self.place.load(self.operation, host)
    }

    pub(super) fn call(&mut self) -> Result<()> {
        self.place.call(self.operation, &mut self.host)
    }

    /// Makes one more call, on fresh values, and compares its result with the right one.
    pub(super) fn check(&mut self) -> Result<()> {
        self.fill()?;
        self.call()?;
        self.place.unload(self.operation, &mut self.host)?;
        let (rank, ranks, host) = (self.rank, self.host.counts.len(), &self.host);
        let share = |rank: usize| host.share(rank);
        let from = |rank: usize| move |index| value(rank, index);
        let sum = |index| (0..ranks).map(|rank| value(rank, index)).sum::<f32>();
        let (all, values) = (0..host.values.len(), host.values.iter().copied());
        let right = match self.operation {
            Operation::Barrier => true,
            Operation::SendRecv => {
                host.received.iter().copied().eq(all.map(from((rank + ranks - 1) % ranks)))
            }
            Operation::AllReduce => values.eq(all.map(sum)),
            Operation::AllGather => values.eq((0..ranks).flat_map(|r| share(r).map(from(r)))),
            Operation::ReduceScatter => {
                host.values[share(rank)].iter().copied().eq(share(rank).map(sum))
            }
            Operation::Broadcast => values.eq(all.map(from(0))),
            Operation::AllToAll => host
                .parts
                .iter()
                .flatten()
                .copied()
                .eq((0..ranks).flat_map(|r| share(rank).map(from(r)))),
        };
        if right { Ok(()) } else { Err(Failure::other(format!("rank {rank} received wrong data"))) }
    }
}
