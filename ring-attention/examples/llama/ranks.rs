//! Where the ranks come from: threads, child processes, or a launcher's job.

use std::thread;

use anyhow::{Context, Error, Result, anyhow};
use comm_tcp::LocalProcesses;
use ring_attention::{
    Backend, RingAttention,
    comm_core::{CommError, Communicator},
};

use crate::{
    flags::{BackendName, RankFlags},
    report::BadInput,
};

pub(crate) fn is_child() -> bool {
    LocalProcesses::is_child()
}

/// The ranks that live in this process.
pub(crate) struct Ranks {
    rings: Vec<RingAttention>,
    /// Ranks 1 and up, if this process has started them. Dropping them kills them.
    children: Option<LocalProcesses>,
}

impl Ranks {
    pub(crate) fn form(flags: &RankFlags) -> Result<Self> {
        let backend = match flags.backend {
            BackendName::Auto => Backend::Auto,
            BackendName::Threads => Backend::Threads,
            BackendName::Shm => Backend::Shm,
            BackendName::Tcp => Backend::Tcp,
        };
        let mut builder = RingAttention::builder().backend(backend);
        if let Some(threads) = flags.threads {
            builder = builder.threads(threads.into());
        }
        LocalProcesses::exit_with_parent().context("cannot watch the parent process")?;
        let mut children = None;
        let rings = match flags.ranks.filter(|_| !is_child()).map(usize::from) {
            None => builder.build().map(|ring| vec![ring]),
            Some(ranks) if matches!(backend, Backend::Shm | Backend::Tcp) => {
                let host =
                    move |listener, secret| builder.secret(secret).host(listener, ranks).build();
                let (started, ring) =
                    LocalProcesses::start(ranks, host).context("cannot start the ranks")?;
                children = Some(started);
                ring.map(|ring| vec![ring])
            }
            Some(ranks) => builder.build_local(ranks),
        };
        let rings = rings.map_err(|error| match error {
            ring_attention::Error::InvalidInput(_)
            | ring_attention::Error::Comm(CommError::InvalidConfig(_)) => {
                BadInput(error.into()).into()
            }
            other => Error::from(other),
        })?;
        Ok(Self { rings, children })
    }

    /// Whether rank 0, which talks to the user, is among them.
    pub(crate) fn has_first(&self) -> bool {
        self.rings[0].rank() == 0
    }

    /// Tells all ranks why the job is over.
    pub(crate) fn abort(&self, error: Error) -> Error {
        self.rings[0].abort(&format!("{error:#}"));
        error
    }

    /// Gives each rank a clone of `input` for its `work`, and returns rank 0's result if it is here.
    pub(crate) fn run<I: Clone + Send, T: Send>(
        self,
        input: I,
        work: impl Fn(&RingAttention, I) -> Result<T> + Sync,
    ) -> Result<Option<T>> {
        let run_rank = |ring: RingAttention, input| {
            // Burn's other operations run in the current pool, so this gives them the rank's share
            // of the cores too.
            let pool = rayon::ThreadPoolBuilder::new().num_threads(ring.threads());
            let outcome = pool.build().map_err(Error::from).and_then(|pool| {
                let result = pool.install(|| work(&ring, input))?;
                ring.barrier()?;
                Ok((ring.rank() == 0).then_some(result))
            });
            outcome.inspect_err(|error| ring.abort(&format!("{error:#}")))
        };
        let inputs = vec![input; self.rings.len()];
        let outcomes: Vec<_> = thread::scope(|scope| {
            let start = |(ring, input)| {
                thread::Builder::new().spawn_scoped(scope, || run_rank(ring, input))
            };
            let threads: Vec<_> = self.rings.into_iter().zip(inputs).map(start).collect();
            let outcomes = threads.into_iter().map(|thread| {
                thread?.join().unwrap_or_else(|_| Err(anyhow!("a rank has panicked")))
            });
            outcomes.collect()
        });
        drop(self.children);
        Ok(outcomes.into_iter().collect::<Result<Vec<_>>>()?.remove(0))
    }
}
