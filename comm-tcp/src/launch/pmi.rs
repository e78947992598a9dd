//! A client of the PMI-1 protocol of MPICH's mpiexec, for one key.
//!
//! Queries and answers are lines of `name=value` pairs. What a rank puts, the others can get after
//! a barrier. The process manager hangs up after `finalize`, so a process can do this only once.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    os::{fd::BorrowedFd, unix::net::UnixStream},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use super::store::{LIMIT, OpenStore};

const KEY: &str = "comm-tcp";

pub(super) struct Pmi {
    stream: BufReader<UnixStream>,
    kvs_name: String,
    entry: Option<String>,
}

impl Pmi {
    pub(super) fn connect(descriptor: i32, timeout: Duration) -> io::Result<Self> {
        static USED: AtomicBool = AtomicBool::new(false);
        if descriptor < 0 || USED.swap(true, Relaxed) {
            let text =
                "PMI_FD serves one job: duplicate its group, or set MASTER_ADDR and MASTER_PORT";
            return Err(io::Error::other(text));
        }
        // SAFETY: by naming it in PMI_FD, the launcher gives this process the descriptor for good.
        // It is only duplicated, which fails if it is closed.
        #[allow(unsafe_code)]
        let stream =
            UnixStream::from(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?);
        // These fail on anything but a socket, before a byte is written to it.
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        let mut pmi = Self { stream: BufReader::new(stream), kvs_name: String::new(), entry: None };
        pmi.ask("init pmi_version=1 pmi_subversion=1", "cmd")?;
        pmi.kvs_name = pmi.ask("get_my_kvsname", "kvsname")?;
        Ok(pmi)
    }

    /// The value of one `field` in the answer to `query`.
    fn ask(&mut self, query: &str, field: &str) -> io::Result<String> {
        self.stream.get_mut().write_all(format!("cmd={query}\n").as_bytes())?;
        let mut line = String::new();
        (&mut self.stream).take(LIMIT as u64).read_line(&mut line).map_err(|error| {
            io::Error::new(error.kind(), format!("mpiexec did not answer `{query}`: {error}"))
        })?;
        let value = |name: &str| {
            line.split_whitespace().find_map(|w| w.strip_prefix(name)?.strip_prefix('='))
        };
        let answer = value(field).filter(|_| value("rc").is_none_or(|code| code == "0"));
        let refused = || io::Error::other(format!("mpiexec answered `{query}` with {line:?}"));
        answer.map(str::to_owned).ok_or_else(refused)
    }
}

impl OpenStore for Pmi {
    fn set(&mut self, entry: &str) -> io::Result<()> {
        self.ask(&format!("put kvsname={} key={KEY} value={entry}", self.kvs_name), "cmd")?;
        self.get().map(drop)
    }

    fn get(&mut self) -> io::Result<Option<String>> {
        if self.entry.is_none() {
            self.ask("barrier_in", "cmd")?;
            self.entry =
                Some(self.ask(&format!("get kvsname={} key={KEY}", self.kvs_name), "value")?);
            self.ask("finalize", "cmd")?;
        }
        Ok(self.entry.clone())
    }
}
