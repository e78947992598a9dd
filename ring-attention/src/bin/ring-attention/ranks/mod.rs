//! Where the ranks come from: threads, child processes, or a job that this process joins.

#[cfg(feature = "tcp")]
mod children;
pub(crate) mod device;
mod flags;
mod peers;

use std::thread;

pub(crate) use device::DeviceName;
pub(crate) use flags::{BackendName, RankFlags, seconds};
use ring_attention::{
    Backend, Builder, RingAttention,
    comm_core::{Communicator, Limits},
};

use crate::failure::{Failure, Result};

/// Runs `work` for each rank that lives in this process. A rank that fails ends the job.
pub(crate) fn run(
    flags: &RankFlags,
    work: impl Fn(&RingAttention) -> Result<()> + Sync,
) -> Result<()> {
    let work =
        |ring: RingAttention| work(&ring).inspect_err(|failure| ring.abort(&failure.to_string()));
    let backend = match flags.backend {
        BackendName::Auto => Backend::Auto,
        BackendName::Threads => Backend::Threads,
        BackendName::Shm => Backend::Shm,
        BackendName::Tcp => Backend::Tcp,
        BackendName::Nccl => Backend::Nccl,
    };
    backend.check()?;
    flags.device.check()?;
    let mut limits = Limits::default();
    limits.deadline = flags.deadline;
    let builder = RingAttention::builder().backend(backend).timeout(flags.timeout).limits(limits);
    let builder = flags.threads.into_iter().fold(builder, Builder::threads);

    if let (Some(list), Some(rank)) = (&flags.peers, flags.rank) {
        return work(builder.peers(peers::parse(list)?, rank).build()?);
    }
    let Some(ranks) = flags.ranks else { return work(builder.build()?) };
    #[cfg(feature = "tcp")]
    if matches!(backend, Backend::Shm | Backend::Tcp | Backend::Nccl)
        || Backend::Threads.check().is_err()
    {
        return children::run(ranks, flags.timeout, builder, work);
    }
    on_threads(builder.build_local(ranks)?, work)
}

fn on_threads(
    rings: Vec<RingAttention>,
    work: impl Fn(RingAttention) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let start = |ring| thread::Builder::new().spawn_scoped(scope, || work(ring));
        let threads: Vec<_> = rings.into_iter().map(start).collect();
        let outcomes = threads.into_iter().enumerate().map(|(rank, thread)| {
            let thread =
                thread.map_err(|e| Failure::other(format!("cannot start rank {rank}: {e}")))?;
            thread.join().unwrap_or_else(|_| Err(Failure::other(format!("rank {rank} panicked"))))
        });
        outcomes.filter_map(Result::err).min_by_key(|failure| failure.kind).map_or(Ok(()), Err)
    })
}
