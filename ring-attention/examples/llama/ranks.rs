//! Where the ranks come from: threads, child processes, or a launcher's job.

use std::{
    env,
    net::TcpListener,
    process::{Child, Command},
    thread,
};

use anyhow::{Context, Error, Result, anyhow};
use ring_attention::{
    Backend, RingAttention,
    comm_core::{CommError, Communicator},
};

use crate::{
    flags::{BackendName, RankFlags},
    report::BadInput,
};

/// Set for a child, which then joins its parent's job instead of starting one.
const CHILD: &str = "LLAMA_CHILD";

pub(crate) fn is_child() -> bool {
    env::var_os(CHILD).is_some()
}

/// The ranks that live in this process.
pub(crate) struct Ranks {
    rings: Vec<RingAttention>,
    children: Children,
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
        let mut children = Children(Vec::new());
        let rings = match flags.ranks.filter(|_| !is_child()).map(usize::from) {
            None => builder.build().map(|ring| vec![ring]),
            Some(ranks) if matches!(backend, Backend::Shm | Backend::Tcp) => {
                let listener = children.start(ranks).context("cannot start the ranks")?;
                builder.host(listener, ranks).build().map(|ring| vec![ring])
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

/// Ranks 1 and up, as processes. If their parent dies, their next call fails and they end.
struct Children(Vec<Child>);

impl Children {
    /// Starts this program again for each, and returns where they look for rank 0.
    fn start(&mut self, ranks: usize) -> Result<TcpListener> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env(CHILD, "1").env("WORLD_SIZE", ranks.to_string());
        command.env_remove("TORCHELASTIC_RUN_ID").env_remove("COMM_INTERFACE");
        command.env("MASTER_ADDR", "127.0.0.1");
        command.env("MASTER_PORT", listener.local_addr()?.port().to_string());
        for rank in 1..ranks {
            self.0.push(command.env("RANK", rank.to_string()).spawn()?);
        }
        Ok(listener)
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}
