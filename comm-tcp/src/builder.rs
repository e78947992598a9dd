use std::{net::TcpListener, thread, time::Duration};

use comm_core::{Cause, CommError, CommResult, Group, Limits};

use crate::{
    Launch, TcpComm, address,
    handshake::Secret,
    launch::Meeting,
    rendezvous::{self, Formed, Seat},
    settings::{Settings, needs_a_secret},
    transport::Tcp,
};

/// The most ranks in a job; their addresses fit in one control message.
const MAX_RANKS: usize = 65_536;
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

    /// What every peer must prove that it knows, on loopback too. The default is the variable
    /// `COMM_SECRET`. Someone who sees a handshake can try guesses at it, so make it long and random.
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.settings.secret = Secret(Some(secret.as_ref().into()));
        self
    }

    /// Allows addresses beyond loopback without a secret, so that anyone who can reach a rank's port
    /// can join the job or end it. The variable `COMM_INSECURE=1` does the same.
    pub fn insecure(mut self) -> Self {
        self.settings.insecure = true;
        self
    }

    /// The network interface that peers reach this rank on, by name or by IP address. The default is
    /// the variable `COMM_INTERFACE`, or else the address through which this rank reaches rank 0.
    pub fn interface(mut self, interface: impl Into<String>) -> Self {
        self.settings.interface = Some(interface.into());
        self
    }

    /// Joins as `rank`, given one `host:port` per rank. It listens on its own entry, which must be
    /// an address that the others can reach. Every port but rank 0's may be 0, for any free one.
    pub fn connect(self, addresses: &[String], rank: usize) -> CommResult<TcpComm> {
        let seat = self.seat(rank, addresses.len())?;
        addresses.iter().try_for_each(|address| address::split(address).map(drop))?;
        let listener = self.settings.listen(&addresses[rank])?;
        self.form(seat, Some(listener), &addresses[0])
    }

    /// Joins a job of which only the meeting place is known.
    pub fn join(mut self, launch: &Launch) -> CommResult<TcpComm> {
        match launch.one_host {
            Some(true) => self.settings.interface = None,
            Some(false) if !self.settings.may_leave_loopback() => {
                return Err(needs_a_secret("a job on several hosts"));
            }
            _ => {}
        }
        let seat = self.seat(launch.rank, launch.world_size)?;
        self.start(match seat.rank {
            0 => rendezvous::convene(seat, &launch.meeting),
            _ => rendezvous::join(seat, None, &launch.meeting),
        })
    }

    /// Is rank 0, on a listener that is already bound. The others [`join`](Self::join) its address.
    pub fn host(self, listener: TcpListener, world_size: usize) -> CommResult<TcpComm> {
        self.settings.permitted(vec![address::of(&listener)?])?;
        self.form(self.seat(0, world_size)?, Some(listener), "")
    }

    /// Forms a whole job within this process, on loopback, and returns its ranks in order.
    pub fn loopback(mut self, world_size: usize) -> CommResult<Vec<TcpComm>> {
        self.settings.interface = None;
        self.seat(0, world_size).map(drop)?;
        let listener = self.settings.listen("127.0.0.1:0")?;
        let root = address::of(&listener)?.to_string();
        let mut listener = Some(listener);
        let failed = |peer, why: String| CommError::ConnectionFailed {
            peer: Some(peer),
            address: root.clone(),
            source: Cause::new(why),
        };
        thread::scope(|scope| {
            let start = |rank| {
                let (this, root, listener) = (&self, &root, listener.take());
                let form = move || this.form(this.seat(rank, world_size)?, listener, root);
                (rank, thread::Builder::new().spawn_scoped(scope, form))
            };
            let threads: Vec<_> = (0..world_size).map(start).collect();
            (threads.into_iter())
                .map(|(rank, thread)| {
                    let thread = thread.map_err(|error| failed(rank, error.to_string()))?;
                    thread.join().map_err(|_| failed(rank, "its thread panicked".into()))?
                })
                .collect()
        })
    }

    fn seat(&self, rank: usize, world_size: usize) -> CommResult<Seat> {
        let timeout = self.settings.timeout;
        let problem = if !(1..=MAX_RANKS).contains(&world_size) {
            format!("a job has 1 to {MAX_RANKS} ranks, not {world_size}")
        } else if rank >= world_size {
            format!("there is no rank {rank} in a job of {world_size}: ranks count from 0")
        } else if !(Duration::from_millis(10)..=MAX_TIMEOUT).contains(&timeout) {
            format!("the timeout must be from 10 ms to a year, not {timeout:?}")
        } else if self.settings.secret.0.as_ref().is_some_and(|secret| secret.is_empty()) {
            "COMM_SECRET is empty: give it a value, or unset it".into()
        } else {
            return Ok(Seat { rank, world_size, settings: self.settings.clone() });
        };
        Err(CommError::InvalidConfig(problem))
    }

    fn form(&self, seat: Seat, listener: Option<TcpListener>, root: &str) -> CommResult<TcpComm> {
        self.start(match listener {
            Some(listener) if seat.rank == 0 => rendezvous::host(seat, listener, 0),
            listener => rendezvous::join(seat, listener, &Meeting::at(root)),
        })
    }

    fn start(&self, formed: CommResult<Formed>) -> CommResult<TcpComm> {
        Ok(TcpComm { group: Group::new(Tcp::start(formed?, self.limits)?, self.limits) })
    }
}
