use std::{net::TcpListener, sync::Arc, thread, time::Duration};

use comm_core::{Cause, CommError, CommResult, Group, Limits};

use crate::{
    KeySource, Launch, TcpComm, address,
    rendezvous::{self, Formed, RankConfig},
    settings::{Secret, Settings},
    transport::Tcp,
};

/// The most ranks in a job. The addresses of this many still fit in one control message.
pub(crate) const MAX_RANKS: usize = 65_536;
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// Settings for a job over TCP, and the ways to form one. Each returns when all ranks are there.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TcpBuilder {
    settings: Settings,
    limits: Limits,
}

impl TcpBuilder {
    /// The longest wait for the job to form, or for a peer that shows no sign of life. A peer that
    /// is busy still shows them. From 10 ms to a year; the default is 60 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// The bounds on buffering, message size and waiting.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// What every peer must prove that it knows, and what keys the encryption. Someone who can pose
    /// as a rank's port can try guesses at it, so make it long and random.
    ///
    /// The default is the variable `COMM_SECRET`, or else the text of a file that only the user can
    /// read, made on first use: `~/.comm-tcp-key`, or the one that `COMM_KEY_FILE` names.
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.settings.secret = Some(Secret(secret.as_ref().into()));
        self
    }

    /// Does without the key file. Unless there is a secret, anyone who can reach a rank's port can
    /// then join the job or end it. The variable `COMM_INSECURE=1` does the same.
    pub fn insecure(mut self) -> Self {
        self.settings.insecure = true;
        self
    }

    /// Turns encryption off, for a network that is trusted. Peers still prove the secret when they
    /// connect, but whoever can read or change packets can then read or change the data. Every rank
    /// must choose alike. The variable `COMM_PLAINTEXT=1` does the same.
    pub fn plaintext(mut self) -> Self {
        self.settings.encrypted = false;
        self
    }

    /// Whether links will be encrypted.
    pub fn encrypts(&self) -> bool {
        self.settings.encrypted
    }

    /// What will decide who can join, or why that cannot work. It makes no key file.
    pub fn key_source(&self) -> CommResult<KeySource> {
        self.settings.key_source()
    }

    /// The network interface that peers reach this rank on, by name or by IP address. The default
    /// is the variable `COMM_INTERFACE`, or else the address through which this rank reaches rank
    /// 0.
    pub fn interface(mut self, interface: impl Into<String>) -> Self {
        self.settings.interface = Some(interface.into());
        self
    }

    /// Joins as `rank`, given one `host:port` per rank. It listens on its own entry, which must be
    /// an address that the others can reach. Every port but rank 0's may be 0, for any free one.
    pub fn connect(self, addresses: &[String], rank: usize) -> CommResult<TcpComm> {
        addresses.iter().try_for_each(|address| address::split(address).map(drop))?;
        let config = self.config(rank, addresses.len(), false)?;
        let listener = self.settings.listen(&addresses[rank])?;
        self.form(config, Some(listener), &addresses[0])
    }

    /// Joins a job of which only the rendezvous address is known, as under a launcher.
    pub fn join(mut self, launch: &Launch) -> CommResult<TcpComm> {
        if launch.one_host {
            self.settings.interface = None;
        }
        let config = self.config(launch.rank, launch.world_size, false)?;
        self.start(match launch.is_server() {
            true => rendezvous::listen_and_serve(config, launch),
            false => rendezvous::join(config, None, launch),
        })
    }

    /// Forms the job as rank 0, on a listener that is already bound. The others
    /// [`join`](Self::join) its address.
    pub fn host(self, listener: TcpListener, world_size: usize) -> CommResult<TcpComm> {
        self.form(self.config(0, world_size, false)?, Some(listener), "")
    }

    /// Forms a whole job within this process, on loopback, and returns its ranks in order.
    pub fn loopback(mut self, world_size: usize) -> CommResult<Vec<TcpComm>> {
        self.settings.interface = None;
        let first = self.config(0, world_size, true)?;
        let listener = self.settings.listen("127.0.0.1:0")?;
        let root = address::of(&listener)?.to_string();
        let mut listener = Some(listener);
        let fail = |error| first.failure.get_or_init(|| error).clone();
        let lost = |peer, why: String| {
            let (address, source) = (root.clone(), Cause::new(why));
            fail(CommError::ConnectionFailed { peer: Some(peer), address, source })
        };
        thread::scope(|scope| {
            let start = |rank| {
                let (this, root, listener) = (&self, &root, listener.take());
                let config = RankConfig { rank, ..first.clone() };
                let form = move || this.form(config, listener, root).map_err(fail);
                let thread = thread::Builder::new().spawn_scoped(scope, form);
                thread.map_err(|error| lost(rank, error.to_string()))
            };
            let threads: Vec<_> = (0..world_size).map(start).collect();
            (threads.into_iter().enumerate())
                .map(|(rank, thread)| {
                    thread?.join().map_err(|_| lost(rank, "its thread panicked".into()))?
                })
                .collect()
        })
    }

    fn config(
        &self,
        rank: usize,
        world_size: usize,
        within_process: bool,
    ) -> CommResult<RankConfig> {
        let timeout = self.settings.timeout;
        let problem = if !(1..=MAX_RANKS).contains(&world_size) {
            format!("a job has 1 to {MAX_RANKS} ranks, not {world_size}")
        } else if rank >= world_size {
            format!("there is no rank {rank} in a job of {world_size}: ranks count from 0")
        } else if !(Duration::from_millis(10)..=MAX_TIMEOUT).contains(&timeout) {
            format!("the timeout must be from 10 ms to a year, not {timeout:?}")
        } else {
            let security = self.settings.security(within_process || world_size == 1)?;
            let (settings, failure) = (self.settings.clone(), Arc::default());
            return Ok(RankConfig { rank, world_size, settings, security, failure });
        };
        Err(CommError::InvalidConfig(problem))
    }

    fn form(
        &self,
        config: RankConfig,
        listener: Option<TcpListener>,
        root: &str,
    ) -> CommResult<TcpComm> {
        let launch = Launch::new(config.rank, config.world_size, root);
        self.start(match listener {
            Some(listener) if config.rank == 0 => rendezvous::serve(config, listener, None),
            listener => rendezvous::join(config, listener, &launch),
        })
    }

    fn start(&self, formed: CommResult<Formed>) -> CommResult<TcpComm> {
        Ok(TcpComm { group: Group::new(Tcp::start(formed?, self.limits)?, self.limits) })
    }
}
