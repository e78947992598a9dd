//! Ranks as processes on loopback. This one is rank 0, and starts itself again for the others.

use std::{
    env, io,
    net::TcpListener,
    process::{self, Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use ring_attention::{Builder, RingAttention};

use crate::failure::{Failure, Kind, Result};

/// Set for a child, which then joins its parent's job instead of starting one.
const CHILD: &str = "RING_ATTENTION_CHILD";
const POLL: Duration = Duration::from_millis(2);

pub(super) fn run(
    ranks: usize,
    timeout: Duration,
    builder: Builder,
    work: impl Fn(RingAttention) -> Result<()>,
) -> Result<()> {
    if env::var_os(CHILD).is_some() {
        return be_child(builder, work).map_err(|mut failure| {
            failure.quiet = true;
            failure
        });
    }
    let cannot = |error: io::Error| Failure::other(format!("cannot start {ranks} ranks: {error}"));
    let listener = TcpListener::bind("127.0.0.1:0").map_err(cannot)?;
    let port = listener.local_addr().map_err(cannot)?.port();
    let mut children = Children::start(ranks, port).map_err(cannot)?;

    // Until the job has formed, only its parent can tell that a rank has died.
    let host = move || builder.host(listener, ranks).build();
    let forming = thread::Builder::new().spawn(host).map_err(cannot)?;
    let mut died: Option<(Instant, Failure)> = None;
    while !forming.is_finished() {
        died = died.or_else(|| Some((Instant::now(), children.failure()?)));
        // If the job did form just then, its own error says more.
        if let Some((_, failure)) = died.take_if(|(since, _)| since.elapsed() > 100 * POLL) {
            return Err(failure);
        }
        thread::sleep(POLL);
    }
    let ring = forming.join().map_err(|_| Failure::other("rank 0 panicked"))?;
    let outcome = ring.map_err(Failure::from).and_then(work);
    children.wait(if outcome.is_ok() { timeout } else { Duration::from_secs(1) });
    match (outcome, children.failure()) {
        (Ok(()), failure) => failure.map_or(Ok(()), Err),
        (Err(mut failure), of_child) => {
            failure.kind = of_child.map_or(failure.kind, |other| other.kind.min(failure.kind));
            Err(failure)
        }
    }
}

fn be_child(builder: Builder, work: impl Fn(RingAttention) -> Result<()>) -> Result<()> {
    // The parent holds the other end of stdin, which closes however the parent ends.
    let watch_parent = || {
        io::copy(&mut io::stdin(), &mut io::sink()).ok();
        process::exit(1)
    };
    thread::Builder::new()
        .spawn(watch_parent)
        .map_err(|error| Failure::other(error.to_string()))?;
    work(builder.build()?)
}

/// Ranks 1 and up. None outlives this.
struct Children(Vec<Child>);

impl Children {
    fn start(ranks: usize, port: u16) -> io::Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).stdin(Stdio::piped()).env(CHILD, "1");
        command.env("WORLD_SIZE", ranks.to_string());
        command.env_remove("TORCHELASTIC_RUN_ID").env_remove("COMM_INTERFACE");
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
        let mut children = Self(Vec::new());
        for rank in 1..ranks {
            children.0.push(command.env("RANK", rank.to_string()).spawn()?);
        }
        Ok(children)
    }

    fn statuses(&mut self) -> impl Iterator<Item = Option<ExitStatus>> {
        self.0.iter_mut().map(|child| child.try_wait().ok().flatten())
    }

    /// The most telling failure among those that have exited.
    fn failure(&mut self) -> Option<Failure> {
        let failures = (1..).zip(self.statuses()).filter_map(|(rank, status)| {
            let status = status.filter(|status| !status.success())?;
            let mut failure = Failure::other(format!("rank {rank} ended with {status}"));
            if status.code() == Some(Failure::BAD_INPUT.into()) {
                failure.kind = Kind::Input;
            }
            Some(failure)
        });
        failures.min_by_key(|failure| failure.kind)
    }

    fn wait(&mut self, longest: Duration) {
        let start = Instant::now();
        while self.statuses().any(|status| status.is_none()) && start.elapsed() < longest {
            thread::sleep(POLL);
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}
