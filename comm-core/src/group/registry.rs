//! The endpoints of this process, so that closing reaches all the layers of a rank, and an exit all
//! the ranks.

use std::{
    collections::BTreeMap,
    ops::RangeBounds,
    process,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use super::{Endpoint, exit};

static ENDPOINTS: Mutex<BTreeMap<Key, Weak<Endpoint>>> = Mutex::new(BTreeMap::new());
/// The process that last made an endpoint. The child of a fork inherits all this, but no rank.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Sorts a rank's endpoints together, and each after the one that it is built over.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    process: u32,
    /// The serial number of the rank's lowest endpoint.
    lowest: u64,
    serial: u64,
}

impl Key {
    pub(super) fn new(below: Option<Self>) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = SERIALS.fetch_add(1, Relaxed);
        Self { process: process::id(), lowest: below.map_or(serial, |key| key.lowest), serial }
    }
}

fn endpoints() -> MutexGuard<'static, BTreeMap<Key, Weak<Endpoint>>> {
    ENDPOINTS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn insert(key: Key, endpoint: &Arc<Endpoint>) {
    endpoints().insert(key, Arc::downgrade(endpoint));
    // Exit handlers run last in, first out. An upper layer may have started a library with handlers
    // of its own, as NCCL does, and must close before those run.
    if OWNER.swap(key.process, Relaxed) != key.process || key.serial != key.lowest {
        exit::call_on_success();
    }
}

pub(super) fn remove(key: Key) {
    endpoints().remove(&key);
}

fn top_down(keys: impl RangeBounds<Key>) -> Vec<Arc<Endpoint>> {
    endpoints().range(keys).rev().filter_map(|(_, endpoint)| endpoint.upgrade()).collect()
}

/// All the endpoints of the rank that has this one, from the top down.
pub(super) fn layers_of(key: Key) -> Vec<Arc<Endpoint>> {
    top_down(Key { serial: 0, ..key }..=Key { serial: u64::MAX, ..key })
}

/// Closes every rank of this process, as it exits.
pub(super) fn close_all() {
    let process = process::id();
    if OWNER.load(Relaxed) != process {
        return;
    }
    let key = |number| Key { process, lowest: number, serial: number };
    let open = top_down(key(0)..=key(u64::MAX));
    if !open.is_empty() {
        // The exiting thread has lost its thread-local variables, which a transport may need.
        let close = move || open.iter().for_each(|endpoint| drop(endpoint.close()));
        drop(thread::Builder::new().name("comm-exit".into()).spawn(close).map(|done| done.join()));
    }
}
