//! Forming a job: every rank reports to rank 0, which hands out the addresses and hangs up.

mod guest;
mod host;

use std::time::Duration;

use comm_core::CommError;
pub(crate) use guest::join;
pub(crate) use host::{convene, host};

use crate::{door::Door, protocol::Roster, reactor::Reactor, settings::Settings};

const TICK: Duration = Duration::from_millis(20);

/// The place that a process asks for.
pub(crate) struct Seat {
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) settings: Settings,
}

/// A rank that knows all its peers, and has no link to any yet.
pub(crate) struct Formed {
    pub(crate) seat: Seat,
    pub(crate) roster: Roster,
    pub(crate) reactor: Reactor,
    pub(crate) door: Door,
}

fn timed_out(seat: &Seat, missing: &[usize]) -> CommError {
    let seconds = seat.settings.timeout.as_secs_f64();
    let Some(&peer) = missing.first() else {
        let detail = format!("rank 0 did not answer rank {} within {seconds} s", seat.rank);
        return CommError::Timeout { peer: 0, detail };
    };
    let (count, ranks, shown) = (missing.len(), seat.world_size, &missing[..missing.len().min(64)]);
    let detail = format!("{count} of {ranks} ranks did not join within {seconds} s: {shown:?}");
    CommError::Timeout { peer, detail }
}

fn gone_early(peer: usize, address: impl std::fmt::Display) -> CommError {
    CommError::Disconnected { peer, detail: format!("({address}) hung up before the job formed") }
}
