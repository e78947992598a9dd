//! `--trace`: the spans of every rank on one timeline, in a file that rank 0 writes.

mod chrome;
mod clock;
mod recorder;

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

use clock::{Alignment, Offset};
use recorder::Timeline;
pub(crate) use recorder::layer;
use ring_attention_engine::{
    Rank,
    comm_core::{Collectives, Communicator},
};

use crate::{
    console,
    failure::{Failure, Result},
    file::{Destination, InUse},
};

/// The most events that a rank records.
const EVENTS_PER_RANK: usize = 100_000;
/// The most of all ranks together, since rank 0 holds them all.
const EVENTS_PER_JOB: usize = 2_000_000;

/// The trace of the ranks that live in this process, if one was asked for.
pub(crate) struct Trace<'a> {
    path: Option<&'a Path>,
    in_use: Vec<InUse<'a>>,
    /// Only rank 0's process has one, from the time that the job has formed.
    draft: Mutex<Option<Draft>>,
}

struct Draft {
    destination: Destination,
    ranks: usize,
    /// Those that other processes have sent, by rank.
    received: BTreeMap<usize, Timeline>,
}

fn event_limit(ranks: usize) -> usize {
    EVENTS_PER_RANK.min(EVENTS_PER_JOB / ranks)
}

impl<'a> Trace<'a> {
    pub(crate) fn new(path: Option<&'a Path>, in_use: Vec<InUse<'a>>) -> Self {
        Self { path, in_use, draft: Mutex::new(None) }
    }

    /// Collective, also with no trace. Does one rank's `work`, and gives what it recorded to rank 0.
    pub(crate) fn record(&self, engine: &Rank, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(path) = self.path else { return agree(engine, false).and_then(|()| work()) };
        let (rank, ranks) = (engine.rank(), engine.world_size());
        if rank == 0 {
            let destination = Destination::new("--trace", path, &self.in_use)?;
            *self.draft() = Some(Draft { destination, ranks, received: BTreeMap::new() });
        }
        recorder::start(rank, event_limit(ranks));
        agree(engine, true)?;
        // Ranks that are threads share the clock and the recorder.
        if recorder::ranks() == ranks {
            return work();
        }
        let before = Offset::measure(engine)?;
        work()?;
        self.gather(engine, &Alignment { before, after: Offset::measure(engine)? })
    }

    fn gather(&self, engine: &Rank, alignment: &Alignment) -> Result<()> {
        let failed = |error| Failure::other(format!("cannot gather the trace: {error}"));
        let mut own = Vec::new();
        if engine.rank() > 0 {
            let mut timeline = recorder::take().remove(&engine.rank()).unwrap_or_default();
            for event in &mut timeline.events {
                [event.start, event.end] = [event.start, event.end].map(|own| alignment.apply(own));
            }
            own = serde_json::to_vec(&timeline).map_err(failed)?;
        }
        let all = engine.gather(own, 0)?.unwrap_or_default();
        if let Some(draft) = &mut *self.draft() {
            for (rank, json) in all.into_iter().enumerate().skip(1) {
                draft.received.insert(rank, serde_json::from_slice(&json).map_err(failed)?);
            }
        }
        Ok(())
    }

    /// Writes the file if this is rank 0's process, whatever the `outcome` of its ranks. If both fail,
    /// it is the job's failure that is returned.
    pub(crate) fn finish(&self, outcome: Result<()>) -> Result<()> {
        let Some(draft) = self.draft().take() else { return outcome };
        match draft.write() {
            Err(failure) if outcome.is_err() => {
                console::note(&format!("warning: there is no trace: {failure}"));
                outcome
            }
            written => outcome.and(written),
        }
    }

    fn draft(&self) -> MutexGuard<'_, Option<Draft>> {
        self.draft.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Fails unless all ranks trace or none does, because those that do exchange messages of their own.
fn agree(engine: &Rank, tracing: bool) -> Result<()> {
    let all = engine.all_gather(vec![u8::from(tracing)])?.concat();
    match [1, 0].map(|answer| all.iter().position(|&given| given == answer)) {
        [Some(with), Some(without)] => Err(Failure::input(format!(
            "rank {with} has --trace and rank {without} does not: give it to every rank, or to none"
        ))),
        _ => Ok(()),
    }
}

impl Draft {
    fn write(self) -> Result<()> {
        let Self { mut destination, ranks, received: mut timelines } = self;
        timelines.append(&mut recorder::take());
        let name = destination.name.clone();

        // Its size is needed first, since to pass `ulimit -f` while writing would kill the process.
        let mut json = Vec::new();
        chrome::write(&timelines, &mut json)
            .map_err(|error| Failure::other(format!("cannot write {name}: {error}")))?;
        // The work is done, so this is no longer a refusal of the input.
        destination
            .reserve(json.len() as u64)
            .map_err(|failure| Failure::other(failure.to_string()))?;
        destination.write(|file| file.write_all(&json))?;

        if timelines.len() < ranks {
            console::note(&format!("note: the job failed, so {name} has only rank 0's events"));
        }
        let dropped: u64 = timelines.values().map(|timeline| timeline.dropped).sum();
        if dropped > 0 {
            console::note(&format!(
                "warning: a trace holds {} events of each rank, so {name} lacks {dropped} later ones",
                event_limit(ranks)
            ));
        }
        Ok(())
    }
}
