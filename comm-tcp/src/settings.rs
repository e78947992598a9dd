//! Who may connect, and on which addresses a rank listens.

use std::{
    env, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
    time::Duration,
};

use comm_core::{CommError, CommResult};

use crate::{
    address::{self, cannot_listen},
    handshake::Secret,
};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) timeout: Duration,
    pub(crate) secret: Secret,
    /// Whether the user has chosen to go beyond loopback without a secret.
    pub(crate) insecure: bool,
    /// The name or address of the interface to advertise.
    pub(crate) interface: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(60),
            secret: Secret(env::var_os("COMM_SECRET").map(|text| text.as_encoded_bytes().into())),
            insecure: env::var_os("COMM_INSECURE").is_some_and(|value| value == "1"),
            interface: env::var("COMM_INTERFACE").ok().filter(|name| !name.is_empty()),
        }
    }
}

impl Settings {
    pub(crate) fn may_leave_loopback(&self) -> bool {
        self.insecure || self.secret.0.is_some()
    }

    /// Those of the addresses that this rank may use. It is an error if none is left.
    pub(crate) fn permitted(&self, mut all: Vec<SocketAddr>) -> CommResult<Vec<SocketAddr>> {
        let first = all.first().copied();
        all.retain(|address| self.may_leave_loopback() || address::is_loopback(address.ip()));
        first.filter(|_| all.is_empty()).map_or(Ok(all), |address| Err(needs_a_secret(address)))
    }

    /// The address of the chosen interface, if one is chosen.
    pub(crate) fn interface(&self) -> CommResult<Option<IpAddr>> {
        let Some(name) = &self.interface else { return Ok(None) };
        if let Ok(ip) = name.parse() {
            return Ok(Some(ip));
        }
        let mut all = if_addrs::get_if_addrs().map_err(|error| cannot_listen(name, error))?;
        // An IPv6 link-local address means nothing without its interface, which differs by host.
        all.retain(|interface| interface.ip().is_ipv4() || !interface.is_link_local());
        let own = all.iter().filter(|interface| interface.name == *name).map(|found| found.ip());
        own.min_by_key(IpAddr::is_ipv6).map(Some).ok_or_else(|| {
            let names: std::collections::BTreeSet<_> = all.iter().map(|i| &i.name).collect();
            CommError::InvalidConfig(format!(
                "COMM_INTERFACE is {name:?}, but the interfaces with an address are {names:?}"
            ))
        })
    }

    /// Listens for those who dial `address`.
    ///
    /// A name may resolve differently here than on other hosts, as to 127.0.1.1, and an interface is
    /// a second way in. Then it listens on all addresses, if it may.
    pub(crate) fn listen(&self, address: &str) -> CommResult<TcpListener> {
        let (host, port) = address::split(address)?;
        if self.may_leave_loopback() && (address::is_name(host) || self.interface.is_some()) {
            return listen_everywhere(port);
        }
        let resolved = address.to_socket_addrs().map_err(|error| cannot_listen(address, error))?;
        let mut outcome = Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address"));
        for resolved in self.permitted(resolved.collect())? {
            outcome = address::bind(resolved);
            // Were it to try the next, two ranks could each hold the port in one address family.
            if !outcome.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::AddrInUse) {
                break;
            }
        }
        outcome.map_err(|error| cannot_listen(address, error))
    }
}

/// Over IPv6 and IPv4, or over IPv4 alone on a host without IPv6.
pub(crate) fn listen_everywhere(port: u16) -> CommResult<TcpListener> {
    let ipv4 = SocketAddr::from((Ipv4Addr::UNSPECIFIED, port));
    let both = address::bind((Ipv6Addr::UNSPECIFIED, port).into());
    both.or_else(|_| address::bind(ipv4)).map_err(|error| cannot_listen(ipv4, error))
}

pub(crate) fn needs_a_secret(place: impl std::fmt::Display) -> CommError {
    CommError::InvalidConfig(format!(
        "{place} is beyond loopback, where anyone could join the job: set COMM_SECRET to the same \
         long random text on every rank, or COMM_INSECURE=1 to do without"
    ))
}
