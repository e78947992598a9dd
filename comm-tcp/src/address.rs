//! From `host:port` texts to sockets.

use std::{
    io,
    net::{IpAddr, SocketAddr, TcpListener},
};

use comm_core::{Cause, CommError, CommResult};
use socket2::{Domain, Socket, Type};

use crate::open_files;

/// The host and the port. It refuses a text that no lookup could resolve, so that it is not retried
/// until the timeout.
pub(crate) fn split(address: &str) -> CommResult<(&str, u16)> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let fits = |c: char| c.is_alphanumeric() || "-._".contains(c);
    let sound = |host: &str| host.chars().all(fits) || address.parse::<SocketAddr>().is_ok();
    parts.filter(|(host, _)| !host.is_empty() && sound(host)).ok_or_else(|| {
        CommError::InvalidConfig(format!(
            "{address:?} is not an address: write host:port, as in node-a:29500 or [::1]:29500"
        ))
    })
}

pub(crate) fn join(host: &str, port: u16) -> String {
    let bare_ipv6 = host.contains(':') && !host.starts_with('[');
    if bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Whether `host` is a name that other hosts may resolve too.
pub(crate) fn is_name(host: &str) -> bool {
    host != "localhost" && !host.contains(':') && host.parse::<IpAddr>().is_err()
}

pub(crate) fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

pub(crate) fn cannot_listen(address: impl ToString, error: io::Error) -> CommError {
    let (address, source) = (address.to_string(), Cause::new(open_files::explain(error)));
    CommError::ConnectionFailed { peer: None, address, source }
}

pub(crate) fn cannot_reach(peer: usize, address: impl ToString, error: io::Error) -> CommError {
    let (address, source) = (address.to_string(), Cause::new(open_files::explain(error)));
    CommError::ConnectionFailed { peer: Some(peer), address, source }
}

pub(crate) fn of(listener: &TcpListener) -> CommResult<SocketAddr> {
    listener.local_addr().map_err(|error| cannot_listen("the listener's address", error))
}

pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // Lets a restart bind at once. On Windows it would let two ranks share the port.
    socket.set_reuse_address(cfg!(unix))?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    Ok(socket.into())
}
