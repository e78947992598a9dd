//! Jobs that form over TCP, and then share memory where they can.

use std::thread;

use comm_core::{Cause, CommError, Communicator, Group};
use comm_tcp::{Launch, TcpBuilder, TcpComm};

use super::{Backend, Builder, Source};
use crate::{Error, Result};

/// Joins the other processes, if there are any.
pub(super) fn join(builder: &Builder) -> Result<Option<Group>> {
    let tcp = || builder.check_processes().map(|()| tcp(builder));
    let comm = match &builder.source {
        Source::Peers(addresses, rank) => tcp()?.connect(addresses, *rank)?,
        Source::Host(listener, ranks) => {
            let listener = listener.try_clone().map_err(|error| CommError::ConnectionFailed {
                peer: None,
                address: "the given listener".into(),
                source: Cause::new(error),
            })?;
            tcp()?.host(listener, *ranks)?
        }
        _ => match Launch::from_environment()? {
            Some(launch) => tcp()?.join(&launch)?,
            None => return Ok(None),
        },
    };
    settle(builder.backend, &comm).map(Some)
}

/// All the ranks of a job within this process.
pub(super) fn loopback(builder: &Builder, ranks: usize) -> Result<Vec<Group>> {
    let comms = tcp(builder).loopback(ranks)?;
    thread::scope(|scope| {
        let start = |comm: TcpComm| {
            thread::Builder::new().spawn_scoped(scope, move || settle(builder.backend, &comm))
        };
        let threads: Vec<_> = comms.into_iter().map(start).collect();
        let lost = || Error::Unsupported(format!("cannot run a thread for each of {ranks} ranks"));
        threads
            .into_iter()
            .map(|thread| thread.ok().and_then(|t| t.join().ok()).ok_or_else(lost)?)
            .collect()
    })
}

fn tcp(builder: &Builder) -> TcpBuilder {
    let tcp = TcpComm::builder().limits(builder.limits);
    builder.timeout.into_iter().fold(tcp, TcpBuilder::timeout)
}

/// The group that a job which has formed over TCP goes on with.
fn settle(backend: Backend, tcp: &TcpComm) -> Result<Group> {
    let shares = backend != Backend::Tcp && cfg!(feature = "shm");
    tcp.agree(if shares { "the shm or auto backend" } else { "the tcp backend" })?;
    #[cfg(feature = "shm")]
    if shares {
        match comm_shm::SharedMemoryComm::over(tcp).map(|comm| comm.group().clone()) {
            Ok(group) if backend == Backend::Shm && group.backend() != "shm" => {
                let text = "the shm backend needs all ranks on one host, as one user: use auto";
                return Err(tcp.group().fail(CommError::InvalidConfig(text.into())).into());
            }
            Err(CommError::InvalidConfig(reason))
                if backend == Backend::Auto && tcp.group().check().is_ok() =>
            {
                tracing::info!(reason, "the ranks of this host use TCP");
            }
            outcome => return Ok(outcome?),
        }
    }
    Ok(tcp.group().clone())
}
