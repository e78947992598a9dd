//! Timelines in Chrome's trace-event format, which Perfetto reads.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
};

use serde_json::{Map, Value, json};

use super::recorder::{Event, Timeline};

/// The track of all that a rank does itself. Those of its transfers follow.
const MAIN_TRACK: usize = 1;

/// Writes one JSON object, in which each rank is a process. It is written an event at a time, because
/// all of them as one `Value` would take many times the size of the file.
pub(super) fn write(timelines: &BTreeMap<usize, Timeline>, file: &mut dyn Write) -> io::Result<()> {
    file.write_all(br#"{"traceEvents":["#)?;
    let mut separator = "\n";
    let mut emit = |event: Value| -> io::Result<()> {
        file.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
        Ok(serde_json::to_writer(&mut *file, &event)?)
    };
    timelines.iter().try_for_each(|(&rank, timeline)| write_rank(rank, timeline, &mut emit))?;
    file.write_all(b"\n]}\n")
}

fn write_rank(
    rank: usize,
    timeline: &Timeline,
    emit: &mut impl FnMut(Value) -> io::Result<()>,
) -> io::Result<()> {
    let metadata = |name: &str, track: usize, args: Value| json!({"ph": "M", "name": name, "pid": rank, "tid": track, "args": args});
    emit(metadata("process_name", MAIN_TRACK, json!({"name": format!("rank {rank}")})))?;
    emit(metadata("process_sort_index", MAIN_TRACK, json!({"sort_index": rank})))?;
    emit(metadata("thread_name", MAIN_TRACK, json!({"name": "calls"})))?;
    if timeline.dropped > 0 {
        let labels = format!("{} later events are left out", timeline.dropped);
        emit(metadata("process_labels", MAIN_TRACK, json!({"labels": labels})))?;
    }

    let mut events: Vec<_> = timeline.events.iter().collect();
    events.sort_by_key(|event| (event.start, Reverse(event.end)));
    let mut transfers = TransferTracks::default();
    for event in events {
        let track = if event.name == "transfer" { transfers.place(event) } else { MAIN_TRACK };
        let args: Map<_, _> =
            event.counts.iter().map(|count| (count.name.to_string(), count.value.into())).collect();
        let [start, length] =
            [event.start, event.end.saturating_sub(event.start)].map(|nanos| nanos as f64 / 1e3);
        emit(json!({
            "ph": "X", "name": event.name, "pid": rank, "tid": track, "ts": start, "dur": length,
            "args": args,
        }))?;
    }
    (1..=transfers.busy_until.len()).try_for_each(|number| {
        emit(metadata("thread_name", MAIN_TRACK + number, json!({"name": "transfers"})))
    })
}

/// The events of one track must nest, so transfers that are in flight together need a track each.
#[derive(Default)]
struct TransferTracks {
    busy_until: Vec<i64>,
}

impl TransferTracks {
    /// The first track that is free for a transfer. They must be placed in the order in which they start.
    fn place(&mut self, transfer: &Event) -> usize {
        let free = self.busy_until.iter().position(|&end| end <= transfer.start);
        let index = free.unwrap_or_else(|| {
            self.busy_until.push(0);
            self.busy_until.len() - 1
        });
        self.busy_until[index] = transfer.end;
        MAIN_TRACK + 1 + index
    }
}
