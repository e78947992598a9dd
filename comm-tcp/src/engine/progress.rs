//! The ranks' announcements of progress, which are passed on over all liveness links as departures
//! are.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use super::{Links, liveness::Phase};
use crate::protocol::Control;

/// Each rank's latest announcement. Callers who wait read it without the engine's lock.
#[derive(Clone, Default)]
pub(crate) struct Announcements(Arc<Mutex<BTreeMap<usize, Announcement>>>);

#[derive(Clone, Copy)]
pub(crate) struct Announcement {
    number: u64,
    pub(crate) when: Instant,
}

impl Announcements {
    pub(crate) fn of(&self, rank: usize) -> Option<Announcement> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&rank).copied()
    }

    fn record(&self, rank: usize, announcement: Announcement) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(rank, announcement);
    }
}

impl Links {
    pub(crate) fn announce_progress(&mut self, when: Instant) {
        let last = self.progress.of(self.rank).map_or(0, |last| last.number);
        self.spread_progress(self.rank, last.saturating_add(1), when.elapsed());
    }

    /// Takes an announcement, and passes it on if it is new.
    pub(super) fn spread_progress(&mut self, rank: usize, number: u64, age: Duration) {
        let is_new = self.progress.of(rank).is_none_or(|last| last.number < number);
        let is_wanted = rank < self.roster.addresses.len() && matches!(self.phase, Phase::Running);
        let Some(when) = Instant::now().checked_sub(age).filter(|_| is_new && is_wanted) else {
            return;
        };
        self.progress.record(rank, Announcement { number, when });
        for (_, channel) in self.channels.iter_mut().filter(|(key, _)| key.role.is_liveness()) {
            channel.say(&Control::Progress { rank, number, age });
        }
    }
}
