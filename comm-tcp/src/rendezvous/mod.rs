//! Forming a job: every rank reports to one, the host, which hands out the addresses and hangs up.
//!
//! The host is rank 0, unless the launcher gives no way to find that.

mod guest;
mod host;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use comm_core::{CommError, CommResult};
pub(crate) use guest::join;
pub(crate) use host::{convene, host};

use crate::{
    door::Door,
    protocol::{Absence, Roster},
    reactor::Reactor,
    secure::Terms,
    settings::Settings,
};

const TICK: Duration = Duration::from_millis(20);

/// The place that a process asks for.
#[derive(Clone)]
pub(crate) struct Seat {
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) settings: Settings,
    pub(crate) terms: Terms,
    /// The first error of the ranks that form within one process, so that the rest need not wait.
    pub(crate) failure: Arc<OnceLock<CommError>>,
}

impl Seat {
    fn check(&self) -> CommResult<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

/// A rank that knows all its peers, and has no link to any yet.
pub(crate) struct Formed {
    pub(crate) seat: Seat,
    pub(crate) roster: Roster,
    pub(crate) reactor: Reactor,
    pub(crate) door: Door,
}

fn timed_out(seat: &Seat, Absence { host, missing, refusal }: &Absence) -> CommError {
    let seconds = seat.settings.timeout.as_secs_f64();
    let Some(&peer) = missing.first() else {
        let detail = format!("rank {host} did not answer rank {} within {seconds} s", seat.rank);
        return CommError::Timeout { peer: *host, detail };
    };
    let (count, ranks, shown) = (missing.len(), seat.world_size, &missing[..missing.len().min(64)]);
    let cause = refusal.as_ref().map_or(String::new(), |refusal| format!("; {refusal}"));
    let detail =
        format!("{count} of {ranks} ranks did not join within {seconds} s: {shown:?}{cause}");
    CommError::Timeout { peer, detail }
}

fn gone_early(peer: usize, address: impl std::fmt::Display) -> CommError {
    CommError::Disconnected { peer, detail: format!("({address}) hung up before the job formed") }
}
