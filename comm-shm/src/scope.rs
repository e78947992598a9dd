//! Running a closure on every rank of a group of threads.

use std::{
    any::Any,
    fmt::Display,
    panic::{self, AssertUnwindSafe},
    thread,
};

use comm_core::{CommError, Communicator};

use crate::{SharedMemoryComm, SharedMemoryGroup};

impl SharedMemoryGroup {
    /// Runs `work` on a rank for each of `contexts`, such as devices, each on a thread of its own,
    /// and returns the results in order.
    ///
    /// A rank that fails or panics ends the job, so none waits for it. The error is that rank's,
    /// not the news of it that the others got. An empty list is an error.
    ///
    /// ```
    /// use comm_core::{Collectives, CommResult, Reduction};
    /// use comm_shm::SharedMemoryGroup;
    ///
    /// let sums = SharedMemoryGroup::run([1.0f32, 2.0, 4.0], |comm, own| -> CommResult<f32> {
    ///     let mut values = [own];
    ///     comm.all_reduce(&mut values, Reduction::Sum)?;
    ///     Ok(values[0])
    /// })?;
    /// assert_eq!(sums, [7.0; 3]);
    /// # Ok::<(), comm_core::CommError>(())
    /// ```
    pub fn run<C: Send, T: Send, E: From<CommError> + Display + Send>(
        contexts: impl IntoIterator<Item = C>,
        work: impl Fn(&SharedMemoryComm, C) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let contexts: Vec<C> = contexts.into_iter().collect();
        let comms = Self::new(contexts.len())?.into_comms();
        let run_rank = |comm: SharedMemoryComm, context| {
            let peer = comm.rank();
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(&comm, context)));
            let panicked =
                |payload| Err(CommError::Aborted { peer, reason: panic_reason(payload) }.into());
            outcome.unwrap_or_else(panicked).map_err(|error: E| {
                let first =
                    comm.group().fail(CommError::Aborted { peer, reason: error.to_string() });
                RankError { error, is_cause: first.peer() == Some(peer) }
            })
        };
        let outcomes: Vec<_> = thread::scope(|scope| {
            let start = |(comm, context)| {
                thread::Builder::new().spawn_scoped(scope, || run_rank(comm, context))
            };
            let threads: Vec<_> = comms.into_iter().zip(contexts).map(start).collect();
            let join = |(peer, thread): (usize, std::io::Result<thread::ScopedJoinHandle<_>>)| {
                let lost = |reason| {
                    let error = CommError::Aborted { peer, reason }.into();
                    Err(RankError { error, is_cause: true })
                };
                match thread {
                    Ok(thread) => {
                        thread.join().unwrap_or_else(|payload| lost(panic_reason(payload)))
                    }
                    Err(error) => lost(format!("it has no thread: {error}")),
                }
            };
            threads.into_iter().enumerate().map(join).collect()
        });

        let blamed = outcomes
            .iter()
            .position(|outcome| matches!(outcome, Err(RankError { is_cause: true, .. })));
        outcomes
            .into_iter()
            .skip(blamed.unwrap_or(0))
            .map(|o| o.map_err(|failed| failed.error))
            .collect()
    }
}

struct RankError<E> {
    error: E,
    /// Whether the job's first error blames this rank. If not, its error is only a consequence.
    is_cause: bool,
}

fn panic_reason(panic: Box<dyn Any + Send>) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    text.map_or("it panicked".into(), |text| format!("it panicked: {text}"))
}
