//! Jobs that form over TCP, and then take on the faster backends that they can.

use std::thread;

use comm_core::{Cause, CommError, CommResult, Communicator, Group};
use comm_tcp::{Launch, TcpBuilder, TcpComm};

use super::{Backend, Settings, Source};
use crate::error::{Error, Result};

/// Joins the other processes, if there are any.
pub(super) fn join(settings: &Settings) -> Result<Option<Group>> {
    let tcp = || settings.check_processes().map(|()| tcp(settings));
    let comm = match &settings.source {
        Source::Peers(addresses, rank) => tcp()?.connect(addresses, *rank)?,
        Source::Host(listener, ranks) => {
            let listener = listener.try_clone().map_err(|error| CommError::ConnectionFailed {
                peer: None,
                address: "the given listener".into(),
                source: Cause::new(error),
            })?;
            tcp()?.host(listener, *ranks)?
        }
        Source::Join { root, rank, ranks } => tcp()?.join(&Launch::new(*rank, *ranks, root))?,
        _ => match Launch::from_environment()? {
            Some(launch) => tcp()?.join(&launch)?,
            None => return Ok(None),
        },
    };
    settle(settings.backend, &comm).map(Some)
}

/// All the ranks of a job within this process.
pub(super) fn loopback(settings: &Settings, ranks: usize) -> Result<Vec<Group>> {
    let comms = tcp(settings).loopback(ranks)?;
    thread::scope(|scope| {
        let start = |comm: TcpComm| {
            thread::Builder::new().spawn_scoped(scope, move || settle(settings.backend, &comm))
        };
        let threads: Vec<_> = comms.into_iter().map(start).collect();
        let lost = || Error::Unsupported(format!("cannot run a thread for each of {ranks} ranks"));
        threads
            .into_iter()
            .map(|thread| thread.ok().and_then(|t| t.join().ok()).ok_or_else(lost)?)
            .collect()
    })
}

fn tcp(settings: &Settings) -> TcpBuilder {
    let tcp = TcpComm::builder().limits(settings.limits);
    let tcp = settings.secret.iter().map(|secret| &secret.0).fold(tcp, TcpBuilder::secret);
    settings.timeout.into_iter().fold(tcp, TcpBuilder::timeout)
}

/// The group that a job which has formed over TCP goes on with.
fn settle(backend: Backend, tcp: &TcpComm) -> Result<Group> {
    let overlays = [
        #[cfg(feature = "shm")]
        Overlay {
            name: "shm",
            backend: Backend::Shm,
            start: |below, _| Ok(comm_shm::SharedMemoryComm::over(below)?.group().clone()),
        },
        #[cfg(feature = "nccl")]
        Overlay {
            name: "nccl",
            backend: Backend::Nccl,
            // Unless it is named, it waits for CUDA tensors, and is never loaded for any others.
            start: |below, is_named| match is_named {
                true => Ok(comm_nccl::NcclComm::over(below)?.group().clone()),
                false => Ok(comm_nccl::NcclComm::builder().on_demand(below)),
            },
        },
    ];
    // A backend that is named is the top overlay.
    let count =
        overlays.iter().position(|overlay: &Overlay| overlay.backend == backend).map(|top| top + 1);
    let overlays =
        &overlays[..count.unwrap_or(if backend == Backend::Auto { overlays.len() } else { 0 })];
    let name = |overlay: &Overlay| match (overlay.backend, backend) {
        (Backend::Nccl, Backend::Auto) => ", then nccl on call".into(),
        _ => format!(", then {}", overlay.name),
    };
    let names: String = overlays.iter().map(name).collect();
    tcp.agree(&format!("the backends tcp{names}"))?;

    let mut group = tcp.group().clone();
    for overlay in overlays {
        match (overlay.start)(&group, overlay.backend == backend) {
            Err(CommError::InvalidConfig(reason))
                if overlay.backend != backend && group.check().is_ok() =>
            {
                tracing::info!(reason, "going on without {}", overlay.name);
            }
            started => group = started?,
        }
    }
    if backend == Backend::Shm && group.backend() != "shm" {
        let text = "the shm backend needs all ranks on one host, as one user: use auto";
        return Err(group.fail(CommError::InvalidConfig(text.into())).into());
    }
    Ok(group)
}

/// A backend that starts over another.
struct Overlay {
    name: &'static str,
    backend: Backend,
    /// Takes the group below, and whether this backend was asked for by name.
    start: fn(&Group, bool) -> CommResult<Group>,
}
