//! Ranks as processes on loopback. This one is rank 0, and starts itself again for the others.

use std::{
    env,
    io::{self, PipeWriter},
    net::TcpListener,
    process::{self, Child, Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use ring_attention::{Builder, RingAttention};

use crate::failure::{Failure, Kind, Result};

/// Set for a child, which then joins its parent's job instead of starting one.
const CHILD: &str = "RING_ATTENTION_CHILD";
const POLL: Duration = Duration::from_millis(2);
/// How long rank 0 gets to end with an error of its own, which says more, after a child was killed.
const AFTER_A_KILL: Duration = Duration::from_millis(200);
/// The same after a child has exited. Rank 0 may have told it to, and be telling the others.
const AFTER_AN_EXIT: Duration = Duration::from_secs(3);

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
        let patience = if children.any_was_killed() { AFTER_A_KILL } else { AFTER_AN_EXIT };
        if let Some((_, failure)) = died.take_if(|(since, _)| since.elapsed() > patience) {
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
struct Children {
    processes: Vec<Child>,
    /// The other end of their stdin. They share one pipe, to spare the parent's open files.
    _lifeline: PipeWriter,
}

impl Children {
    fn start(ranks: usize, port: u16) -> io::Result<Self> {
        let (stdin, _lifeline) = io::pipe()?;
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).stdin(stdin).env(CHILD, "1");
        command.env("WORLD_SIZE", ranks.to_string());
        command.env_remove("TORCHELASTIC_RUN_ID").env_remove("COMM_INTERFACE");
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
        let mut children = Self { processes: Vec::new(), _lifeline };
        for rank in 1..ranks {
            children.processes.push(command.env("RANK", rank.to_string()).spawn()?);
        }
        Ok(children)
    }

    fn statuses(&mut self) -> impl Iterator<Item = Option<ExitStatus>> {
        self.processes.iter_mut().map(|child| child.try_wait().ok().flatten())
    }

    fn any_was_killed(&mut self) -> bool {
        self.statuses().flatten().any(|status| status.code().is_none())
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
        // Polls are counted, because a clock would run on while the whole job is stopped.
        let mut left = longest;
        while self.statuses().any(|status| status.is_none()) && !left.is_zero() {
            thread::sleep(POLL);
            left = left.saturating_sub(POLL);
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.processes {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}
