//! Compute threads, each with scratch memory of its own.

use std::sync::{Mutex, OnceLock, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result, zeroed};

/// Reusable f32 memory that starts on a cache line.
#[derive(Default)]
pub(super) struct Aligned(Vec<f32>);

impl Aligned {
    const LINE: usize = 64;

    /// Returns `len` values, which hold whatever they held before. The memory grows if it must.
    pub(super) fn get(&mut self, len: usize) -> Result<&mut [f32]> {
        let padded = len.saturating_add(Self::LINE / 4);
        if self.0.len() < padded {
            self.0 = Vec::new();
            self.0 = zeroed(&[padded])?;
        }
        let skip = self.0.as_ptr().addr().wrapping_neg() % Self::LINE / 4;
        Ok(&mut self.0[skip..][..len])
    }

    /// Returns parts of these lengths, each of which starts on a cache line.
    #[inline]
    pub(super) fn parts<const N: usize>(&mut self, lens: [usize; N]) -> Result<[&mut [f32]; N]> {
        let padded = lens.map(|len| len.next_multiple_of(Self::LINE / 4));
        let mut parts = carve(self.get(padded.iter().sum())?, padded);
        for (part, len) in parts.iter_mut().zip(lens) {
            *part = &mut std::mem::take(part)[..len];
        }
        Ok(parts)
    }
}

/// A task, with the scratch memory of the thread that runs it.
pub(super) struct WithScratch<'a, T> {
    pub(super) task: T,
    pub(super) scratch: &'a mut Aligned,
}

/// Splits scratch memory into parts of these lengths.
#[inline(always)]
pub(super) fn carve<const N: usize>(mut scratch: &mut [f32], lens: [usize; N]) -> [&mut [f32]; N] {
    lens.map(|len| {
        let (part, rest) = std::mem::take(&mut scratch).split_at_mut(len);
        scratch = rest;
        part
    })
}

/// A rank's compute threads, and the memory that they reuse from call to call.
pub(super) struct Workspace {
    pub(super) workers: Workers,
    /// The state of the current head chunk's queries, which lasts from one K/V block to the next.
    pub(super) state: Aligned,
    /// The same for the queries that go to the decode kernel.
    pub(super) decode_state: Aligned,
    /// The running states that the decode kernel's tasks produce, before they are merged.
    pub(super) part_states: Aligned,
}

impl Workspace {
    pub(super) fn new(threads: usize) -> Result<Self> {
        let (state, decode_state, part_states) = Default::default();
        Ok(Self { workers: Workers::new(threads)?, state, decode_state, part_states })
    }
}

pub(super) struct Workers {
    /// The threads besides the caller's.
    pool: Option<ThreadPool>,
    scratch: Vec<Aligned>,
}

impl Workers {
    pub(super) fn new(threads: usize) -> Result<Self> {
        let builder = ThreadPoolBuilder::new().thread_name(|index| format!("attention-{index}"));
        let pool = (threads > 1).then(|| builder.num_threads(threads - 1).build()).transpose();
        let pool =
            pool.map_err(|e| Error::Exhausted(format!("cannot start {threads} threads: {e}")))?;
        Ok(Self { pool, scratch: (0..threads).map(|_| Aligned::default()).collect() })
    }

    pub(super) fn threads(&self) -> usize {
        self.scratch.len()
    }

    /// Does `work` on each task, starting them in order. After an error, no further task starts.
    pub(super) fn run<T: Send>(
        &mut self,
        tasks: Vec<T>,
        work: impl Fn(T, &mut Aligned) -> Result<()> + Sync,
    ) -> Result<()> {
        let wanted = tasks.len().min(self.threads());
        let (queue, failure) = (Mutex::new(tasks.into_iter()), OnceLock::new());
        let next = || {
            let task = queue.lock().unwrap_or_else(PoisonError::into_inner).next();
            task.filter(|_| failure.get().is_none())
        };
        let serve = |memory: &mut Aligned| {
            if let Err(error) = std::iter::from_fn(next).try_for_each(|task| work(task, memory)) {
                failure.get_or_init(|| error);
            }
        };
        match (&self.pool, &mut self.scratch[..wanted]) {
            (Some(pool), [own, others @ ..]) => pool.in_place_scope(|scope| {
                others.iter_mut().for_each(|memory| scope.spawn(|_| serve(memory)));
                serve(own);
            }),
            (_, scratch) => scratch.iter_mut().for_each(serve),
        }
        failure.into_inner().map_or(Ok(()), Err)
    }
}
