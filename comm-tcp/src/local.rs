//! A launcher for one host: this process is rank 0, and starts its own program again for the
//! others.

use std::{
    env,
    error::Error,
    fmt,
    io::{self, PipeWriter},
    net::TcpListener,
    process::{self, Child, Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use crate::{builder::MAX_RANKS, random};

/// This variable is set for a child, which then joins its parent's job instead of starting one.
const CHILD: &str = "COMM_TCP_CHILD";
const POLL: Duration = Duration::from_millis(2);
/// After a signal has ended a child, rank 0 gets this long to fail with an error of its own, which
/// says more than the child's status does.
const AFTER_A_KILL: Duration = Duration::from_millis(200);
/// After a child has exited by itself, rank 0 gets longer: it may have refused that child, and
/// still be telling the others why.
const AFTER_AN_EXIT: Duration = Duration::from_secs(3);

/// Ranks 1 and up of a job on this host, as child processes that run this same program.
///
/// The children get this process's arguments, and the variables that
/// [`Launch::from_environment`](crate::Launch::from_environment) reads. The job listens on loopback
/// only, and has a new secret. Dropping this kills the children that still run.
///
/// ```no_run
/// use std::time::Duration;
///
/// use comm_core::Communicator;
/// use comm_tcp::{Launch, LocalProcesses, TcpComm};
///
/// if LocalProcesses::is_child() {
///     LocalProcesses::exit_with_parent()?;
///     let launch = Launch::from_environment()?.ok_or("the parent sets the variables")?;
///     TcpComm::builder().join(&launch)?.barrier()?;
/// } else {
///     let host = |listener, secret| TcpComm::builder().secret(secret).host(listener, 4);
///     let (mut children, comm) = LocalProcesses::start(4, host)?;
///     comm?.barrier()?;
///     children.wait(Duration::from_secs(10));
///     assert!(children.failures().is_empty());
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct LocalProcesses {
    children: Vec<Child>,
    /// The writing end of the children's stdin, which the system closes however this process ends.
    /// They all share one pipe, so that a large job does not use up this process's open files.
    _lifeline: PipeWriter,
}

impl LocalProcesses {
    /// Whether this process is a child that [`start`](Self::start) has started.
    pub fn is_child() -> bool {
        env::var_os(CHILD).is_some()
    }

    /// In a child, starts a thread that exits the process with the status 1 when the parent has
    /// ended, even if the parent was killed. In any other process it does nothing.
    ///
    /// The child notices that on a pipe which it gets as its stdin, so it has no other input. On
    /// Unix, this leaves the child's stdin empty, so that reading it does not block.
    pub fn exit_with_parent() -> io::Result<()> {
        if !Self::is_child() {
            return Ok(());
        }
        let mut lifeline = take_stdin()?;
        let watch_parent = move || {
            io::copy(&mut lifeline, &mut io::sink()).ok();
            process::exit(1)
        };
        thread::Builder::new().name("comm-lifeline".into()).spawn(watch_parent).map(drop)
    }

    /// Starts ranks 1 and up of `world_size`, and returns them with the result of `host`.
    ///
    /// `host` gets rank 0's listener and the job's secret, and forms the job, as
    /// [`TcpBuilder::host`](crate::TcpBuilder::host) does. That call's timeout bounds this one.
    ///
    /// Until the job has formed, only the parent can tell that a child has died. So `host` runs on
    /// a thread of its own while this one watches the children. If one fails, this returns within
    /// about three seconds, and leaves that thread to end at its timeout.
    pub fn start<T: Send + 'static>(
        world_size: usize,
        host: impl FnOnce(TcpListener, String) -> T + Send + 'static,
    ) -> Result<(Self, T), StartError> {
        if !(1..=MAX_RANKS).contains(&world_size) {
            let text = format!("a job has 1 to {MAX_RANKS} ranks, not {world_size}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, text).into());
        }
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let secret = random::secret()?;
        let mut processes = Self::spawn(world_size, listener.local_addr()?.port(), &secret)?;

        let forming = thread::Builder::new().spawn(move || host(listener, secret))?;
        let (mut failures, mut noticed) = (Vec::new(), Instant::now());
        while !forming.is_finished() {
            // Only the first failures are kept, since later ones may be their consequences.
            if failures.is_empty() {
                (failures, noticed) = (processes.failures(), Instant::now());
            }
            let grace = if processes.any_was_killed() { AFTER_A_KILL } else { AFTER_AN_EXIT };
            if !failures.is_empty() && noticed.elapsed() > grace {
                return Err(StartError::Children(failures));
            }
            thread::sleep(POLL);
        }
        let formed = forming.join().map_err(|_| StartError::Panicked)?;
        Ok((processes, formed))
    }

    /// Waits until every child has ended, or for about the `longest` time.
    pub fn wait(&mut self, longest: Duration) {
        // Polls are counted, because a clock would run on while the whole job is stopped.
        let mut left = longest;
        while self.statuses().any(|status| status.is_none()) && !left.is_zero() {
            thread::sleep(POLL);
            left = left.saturating_sub(POLL);
        }
    }

    /// The children that have ended without success so far, in rank order. It does not wait.
    pub fn failures(&mut self) -> Vec<ChildFailure> {
        let failures = (1..).zip(self.statuses()).filter_map(|(rank, status)| {
            Some(ChildFailure { rank, status: status.filter(|status| !status.success())? })
        });
        failures.collect()
    }

    fn spawn(world_size: usize, port: u16, secret: &str) -> io::Result<Self> {
        let (stdin, _lifeline) = io::pipe()?;
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).stdin(stdin).env(CHILD, "1");
        // Other users can read the arguments of a process, but not its variables.
        command.env("WORLD_SIZE", world_size.to_string()).env("COMM_SECRET", secret);
        // Either of these, if inherited, would lead a child away from its parent's port.
        command.env_remove("TORCHELASTIC_RUN_ID").env_remove("COMM_INTERFACE");
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
        let mut processes = Self { children: Vec::new(), _lifeline };
        for rank in 1..world_size {
            processes.children.push(command.env("RANK", rank.to_string()).spawn()?);
        }
        Ok(processes)
    }

    /// The status of each child, or `None` for one that still runs.
    fn statuses(&mut self) -> impl Iterator<Item = Option<ExitStatus>> {
        self.children.iter_mut().map(|child| child.try_wait().ok().flatten())
    }

    fn any_was_killed(&mut self) -> bool {
        self.statuses().flatten().any(|status| status.code().is_none())
    }
}

impl Drop for LocalProcesses {
    fn drop(&mut self) {
        for child in &mut self.children {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}

/// Returns what was this process's stdin, and puts `/dev/null` in its place.
#[cfg(unix)]
fn take_stdin() -> io::Result<std::fs::File> {
    use std::{fs::File, os::fd::AsFd};

    let taken = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    Ok(taken.into())
}

#[cfg(not(unix))]
fn take_stdin() -> io::Result<io::Stdin> {
    Ok(io::stdin())
}

/// A child process that has ended without success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChildFailure {
    /// Its rank.
    pub rank: usize,
    /// How it ended.
    pub status: ExitStatus,
}

impl fmt::Display for ChildFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} ended with {}", self.rank, self.status)
    }
}

/// Why [`LocalProcesses::start`] failed. None of its children is left running.
#[derive(Debug)]
#[non_exhaustive]
pub enum StartError {
    /// The number of ranks is out of range, or the system refused a socket, process or thread.
    Io(io::Error),
    /// These children failed before the job had formed. There is at least one.
    Children(Vec<ChildFailure>),
    /// The function that forms the job on rank 0 panicked.
    Panicked,
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl fmt::Display for StartError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::Children(failures) => {
                let texts: Vec<_> = failures.iter().map(ToString::to_string).collect();
                f.write_str(&texts.join("; "))
            }
            Self::Panicked => f.write_str("rank 0 panicked"),
        }
    }
}

impl Error for StartError {}
