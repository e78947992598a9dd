//! Ranks as processes on loopback. This one is rank 0, and starts itself again for the others.

use std::time::Duration;

use comm_tcp::{ChildFailure, LocalProcesses, StartError};
use ring_attention_engine::{Builder, Rank};

use crate::failure::{Failure, Kind, Result};

pub(super) fn run(
    ranks: usize,
    timeout: Duration,
    builder: Builder,
    work: impl Fn(Rank) -> Result<()>,
) -> Result<()> {
    if LocalProcesses::is_child() {
        return be_child(builder, work).map_err(|mut failure| {
            failure.quiet = true;
            failure
        });
    }
    let host = move |listener, secret| builder.secret(secret).host(listener, ranks).build();
    let (mut children, engine) =
        LocalProcesses::start(ranks, host).map_err(|error| match &error {
            StartError::Io(error) => Failure::other(format!("cannot start {ranks} ranks: {error}")),
            StartError::Children(failures) if let Some(failure) = most_telling(failures) => failure,
            _ => Failure::other(error.to_string()),
        })?;
    let outcome = engine.map_err(Failure::from).and_then(work);
    children.wait(if outcome.is_ok() { timeout } else { Duration::from_secs(1) });
    match (outcome, most_telling(&children.failures())) {
        (Ok(()), failure) => failure.map_or(Ok(()), Err),
        (Err(mut failure), of_child) => {
            failure.kind = of_child.map_or(failure.kind, |other| other.kind.min(failure.kind));
            Err(failure)
        }
    }
}

fn be_child(builder: Builder, work: impl Fn(Rank) -> Result<()>) -> Result<()> {
    LocalProcesses::exit_with_parent().map_err(|error| Failure::other(error.to_string()))?;
    work(builder.build()?)
}

/// The failure that best explains the job's end: bad input if a child met that, or else the first.
fn most_telling(failures: &[ChildFailure]) -> Option<Failure> {
    let failures = failures.iter().map(|child| {
        let mut failure = Failure::other(child.to_string());
        if child.status.code() == Some(Failure::BAD_INPUT.into()) {
            failure.kind = Kind::Input;
        }
        failure
    });
    failures.min_by_key(|failure| failure.kind)
}
