//! Where the ranks come from: threads, child processes, or a job that this process joins.

#[cfg(feature = "tcp")]
mod children;
mod flags;
mod peers;

use std::{path::Path, thread};

pub(crate) use flags::{BackendName, RankFlags};
use ring_attention_engine::{
    Backend, Builder, Rank,
    comm_core::{Communicator, Limits},
};

use crate::{
    failure::{Failure, Result},
    file::InUse,
    trace::Trace,
};

/// Runs `work` for each rank that lives in this process, and writes the trace if one is asked for. That
/// may not replace a file which is `in_use`. A rank that fails ends the job.
pub(crate) fn run(
    flags: &RankFlags,
    in_use: &[InUse],
    work: impl Fn(&Rank) -> Result<()> + Sync,
) -> Result<()> {
    let peers = flags.peers.as_ref().and_then(|peers| peers.strip_prefix('@'));
    let peers = peers.map(|path| InUse { role: "--peers", path: Path::new(path) });
    let trace = Trace::new(flags.trace.as_deref(), in_use.iter().copied().chain(peers).collect());
    trace.finish(start(flags, |engine| trace.record(engine, || work(engine))))
}

fn start(flags: &RankFlags, work: impl Fn(&Rank) -> Result<()> + Sync) -> Result<()> {
    let work =
        |engine: Rank| work(&engine).inspect_err(|failure| engine.abort(&failure.to_string()));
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
    let builder = Rank::builder().backend(backend).timeout(flags.timeout).limits(limits);
    let builder =
        flags.threads.into_iter().fold(builder, Builder::threads).f32_products(flags.f32_products);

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

fn on_threads(engines: Vec<Rank>, work: impl Fn(Rank) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let start = |engine| thread::Builder::new().spawn_scoped(scope, || work(engine));
        let threads: Vec<_> = engines.into_iter().map(start).collect();
        let outcomes = threads.into_iter().enumerate().map(|(rank, thread)| {
            let thread =
                thread.map_err(|e| Failure::other(format!("cannot start rank {rank}: {e}")))?;
            thread.join().unwrap_or_else(|_| Err(Failure::other(format!("rank {rank} panicked"))))
        });
        outcomes.filter_map(Result::err).min_by_key(|failure| failure.kind).map_or(Ok(()), Err)
    })
}
