//! Keeps the spans of this process's ranks in memory.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt,
    sync::{Mutex, MutexGuard, PoisonError},
};

use serde::{Deserialize, Serialize};
use tracing::{
    Level, Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id},
};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, registry::LookupSpan};

use super::clock;

/// A span that has closed.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Event {
    pub(super) name: Cow<'static, str>,
    /// This and `end` are readings of [`clock::now`].
    pub(super) start: i64,
    pub(super) end: i64,
    /// Its fields that are numbers, apart from the rank.
    pub(super) counts: Vec<Count>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Count {
    pub(super) name: Cow<'static, str>,
    pub(super) value: u64,
}

/// What one rank has recorded.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Timeline {
    pub(super) events: Vec<Event>,
    /// How many more spans may open. They are counted as they open, so that a span which is kept is
    /// never without the one around it.
    room: usize,
    /// The spans that opened when there was no room left.
    pub(super) dropped: u64,
}

/// By rank. Like the subscriber that fills it, it belongs to the whole process.
static TIMELINES: Mutex<BTreeMap<usize, Timeline>> = Mutex::new(BTreeMap::new());

fn timelines() -> MutexGuard<'static, BTreeMap<usize, Timeline>> {
    TIMELINES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Records the next `limit` spans of a rank.
pub(super) fn start(rank: usize, limit: usize) {
    timelines().insert(rank, Timeline { room: limit, ..Timeline::default() });
}

/// How many ranks of this process are recording.
pub(super) fn ranks() -> usize {
    timelines().len()
}

/// Stops recording, and gives each rank's timeline.
pub(super) fn take() -> BTreeMap<usize, Timeline> {
    std::mem::take(&mut timelines())
}

/// Records the spans of the engine and of the program that have a field `rank`.
pub(crate) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    // The first reading starts the clock, so that times count from the start of the process.
    clock::now();
    Recorder.with_filter(Targets::new().with_target("ring_attention", Level::TRACE))
}

struct Recorder;

/// A span that has not closed yet.
#[derive(Default)]
struct Open {
    rank: Option<usize>,
    event: Event,
}

impl Visit for Open {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "rank" => self.rank = Some(value as usize),
            name => self.event.counts.push(Count { name: name.into(), value }),
        }
    }

    /// The name of a span is fixed in the code, so `bench-comm` names its operation in a field.
    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() == "op" {
            self.event.name = value.to_owned().into();
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        let mut open = Open::default();
        open.event.name = attributes.metadata().name().into();
        attributes.record(&mut open);
        match open.rank.and_then(|rank| timelines().get_mut(&rank).map(Timeline::admit)) {
            Some(true) => open.event.start = clock::now(),
            _ => return,
        }
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(open);
        }
    }

    fn on_close(&self, id: Id, context: Context<S>) {
        let end = clock::now();
        let open = context.span(&id).and_then(|span| span.extensions_mut().remove::<Open>());
        if let Some(Open { rank: Some(rank), event }) = open
            && let Some(timeline) = timelines().get_mut(&rank)
        {
            timeline.events.push(Event { end, ..event });
        }
    }
}

impl Timeline {
    /// Counts a span that opens, and says whether there is room for it.
    fn admit(&mut self) -> bool {
        let fits = self.room > 0;
        if fits {
            self.room -= 1
        } else {
            self.dropped += 1
        }
        fits
    }
}
