//! The engine's warnings, in Python's log: that NCCL did not start, say, or that a kernel fell back.
//!
//! They may come from threads that must never wait for the GIL, so they are kept until a call ends.

use std::{
    fmt::Debug,
    mem,
    sync::{Mutex, PoisonError},
};

use pyo3::prelude::*;
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::Field,
    span::{Attributes, Id, Record},
};

/// Any beyond so many are dropped.
const MOST: usize = 64;

static PENDING: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Keeper;

impl Subscriber for Keeper {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event) {
        let mut parts = Vec::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => parts.insert(0, format!("{value:?}")),
            name => parts.push(format!("{name}: {value:?}")),
        });
        let mut pending = PENDING.lock().unwrap_or_else(PoisonError::into_inner);
        if pending.len() < MOST {
            pending.push(parts.join("; "));
        }
    }

    // No span is enabled.
    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// This module has its own copy of `tracing`, so no other's subscriber is replaced.
pub(crate) fn collect() {
    tracing::subscriber::set_global_default(Keeper).ok();
}

/// Gives those that have come to the logger `ring_attention`.
pub(crate) fn log(py: Python) -> PyResult<()> {
    let pending = mem::take(&mut *PENDING.lock().unwrap_or_else(PoisonError::into_inner));
    pending.into_iter().try_for_each(|text| {
        let logger = py.import("logging")?.call_method1("getLogger", ("ring_attention",))?;
        logger.call_method1("warning", ("%s", text)).map(drop)
    })
}
