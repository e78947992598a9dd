//! Forming a job. One rank is the server, and the others are its clients. Each client reports its
//! address, and the server sends them all the list of addresses and hangs up.
//!
//! The server is rank 0, unless the launcher gives no way to find that rank.

mod client;
mod server;

use std::{
    io,
    net::TcpListener,
    sync::{Arc, OnceLock},
    time::Duration,
};

pub(crate) use client::join;
use comm_core::{CommError, CommResult};
pub(crate) use server::{listen_and_serve, serve};

use crate::{
    acceptor::Acceptor,
    protocol::{MissingRanks, Roster},
    reactor::Reactor,
    secure::Security,
    settings::Settings,
};

const TICK: Duration = Duration::from_millis(20);
/// The longest pause between two attempts of a client to join.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// The rank that a process asks for, and its settings.
#[derive(Clone)]
pub(crate) struct RankConfig {
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) settings: Settings,
    pub(crate) security: Security,
    /// The first error of the ranks that form within one process, so that the rest need not wait.
    pub(crate) failure: Arc<OnceLock<CommError>>,
}

impl RankConfig {
    fn acceptor(&self, listener: TcpListener, reactor: &Reactor) -> io::Result<Acceptor> {
        Acceptor::new(listener, self.settings.timeout, self.security, reactor.registrar.clone())
    }

    fn check(&self) -> CommResult<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

/// A rank that knows all its peers, and has no link to any yet.
pub(crate) struct Formed {
    pub(crate) config: RankConfig,
    pub(crate) roster: Roster,
    pub(crate) reactor: Reactor,
    pub(crate) acceptor: Acceptor,
}

fn timed_out(
    config: &RankConfig,
    MissingRanks { server, missing, refusal }: &MissingRanks,
) -> CommError {
    let seconds = config.settings.timeout.as_secs_f64();
    let Some(&peer) = missing.first() else {
        let detail =
            format!("rank {server} did not answer rank {} within {seconds} s", config.rank);
        return CommError::Timeout { peer: *server, detail };
    };
    let (count, ranks, shown) =
        (missing.len(), config.world_size, &missing[..missing.len().min(64)]);
    let cause = refusal.as_ref().map_or(String::new(), |refusal| format!("; {refusal}"));
    let detail =
        format!("{count} of {ranks} ranks did not join within {seconds} s: {shown:?}{cause}");
    CommError::Timeout { peer, detail }
}

fn gone_early(peer: usize, address: impl std::fmt::Display) -> CommError {
    CommError::Disconnected { peer, detail: format!("({address}) hung up before the job formed") }
}
