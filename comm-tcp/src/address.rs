//! From `host:port` texts to sockets.

use std::{
    io,
    net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::{Duration, Instant},
};

use comm_core::{Cause, CommError, CommResult};
use socket2::{Domain, Socket, Type};

/// Refuses a text that no lookup could resolve, so that it is not retried until the timeout.
pub(crate) fn check(address: &str) -> CommResult<()> {
    let named = address.split_once(':').is_some_and(|(host, port)| {
        let fits = |c: char| c.is_alphanumeric() || "-._".contains(c);
        !host.is_empty() && host.chars().all(fits) && port.parse::<u16>().is_ok()
    });
    if named || address.parse::<SocketAddr>().is_ok() {
        return Ok(());
    }
    Err(CommError::InvalidConfig(format!(
        "{address:?} is not an address: write host:port, as in node-a:29500 or [::1]:29500"
    )))
}

pub(crate) fn cannot_listen(address: impl ToString, error: io::Error) -> CommError {
    let (address, source) = (address.to_string(), Cause::new(error));
    CommError::ConnectionFailed { peer: None, address, source }
}

pub(crate) fn cannot_reach(peer: usize, address: impl ToString, error: io::Error) -> CommError {
    let (address, source) = (address.to_string(), Cause::new(error));
    CommError::ConnectionFailed { peer: Some(peer), address, source }
}

pub(crate) fn of(listener: &TcpListener) -> CommResult<SocketAddr> {
    listener.local_addr().map_err(|error| cannot_listen("the listener's address", error))
}

/// Tries `attempt` on each address that the text resolves to, and returns the first success.
fn on_any<T>(address: &str, attempt: impl Fn(SocketAddr) -> io::Result<T>) -> io::Result<T> {
    let mut outcome = Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address"));
    for resolved in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| attempt(resolved));
    }
    outcome
}

pub(crate) fn listen(address: &str) -> CommResult<TcpListener> {
    let bind = |resolved: SocketAddr| {
        let socket = Socket::new(Domain::for_address(resolved), Type::STREAM, None)?;
        // Lets a restart bind at once. On Windows it would let two ranks share the port.
        socket.set_reuse_address(cfg!(unix))?;
        socket.bind(&resolved.into())?;
        socket.listen(4096)?;
        Ok(socket.into())
    };
    on_any(address, bind).map_err(|error| cannot_listen(address, error))
}

/// Dials until something listens at the address, or the deadline passes.
pub(crate) fn dial(address: &str, deadline: Instant) -> io::Result<TcpStream> {
    let mut pause = Duration::from_millis(2);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let patience = left.clamp(Duration::from_millis(10), Duration::from_secs(3));
        let outcome = on_any(address, |resolved| {
            let stream = TcpStream::connect_timeout(&resolved, patience)?;
            // A socket that dials a free port of its own host can be given that very port.
            if stream.local_addr()? == resolved {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            Ok(stream)
        });
        if outcome.is_ok() || left.is_zero() {
            return outcome;
        }
        thread::sleep(pause.min(left));
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}
