//! Who may connect, and on which addresses a rank listens.

use std::{
    env, fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use comm_core::{CommError, CommResult};

use crate::{
    address::{self, cannot_listen},
    key_file::KeyFile,
    random,
    secure::{Key, Origin, Security},
};

/// What decides who can join a job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeySource {
    /// Whoever knows the [secret](crate::TcpBuilder::secret).
    Secret,
    /// Whoever can read this file, which is made on first use, and for its owner alone.
    File(PathBuf),
    /// Anyone, as the job is [insecure](crate::TcpBuilder::insecure).
    Nothing,
}

#[derive(Clone)]
pub(crate) struct Secret(pub(crate) Arc<[u8]>);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("hidden")
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) timeout: Duration,
    pub(crate) secret: Option<Secret>,
    /// Whether anyone may join, unless there is a secret.
    pub(crate) insecure: bool,
    pub(crate) encrypted: bool,
    key_file: KeyFile,
    /// The name or address of the interface to advertise.
    pub(crate) interface: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        let is_on = |name| env::var_os(name).is_some_and(|value| value == "1");
        Self {
            timeout: Duration::from_secs(60),
            secret: env::var_os("COMM_SECRET").map(|text| Secret(text.as_encoded_bytes().into())),
            insecure: is_on("COMM_INSECURE"),
            encrypted: !is_on("COMM_PLAINTEXT"),
            key_file: KeyFile::from_environment(),
            interface: env::var("COMM_INTERFACE").ok().filter(|name| !name.is_empty()),
        }
    }
}

impl Settings {
    fn secret(&self) -> CommResult<Option<&[u8]>> {
        match self.secret.as_ref().map(|secret| &*secret.0) {
            Some([]) => {
                let text = "COMM_SECRET is empty: give it a value, or unset it";
                Err(CommError::InvalidConfig(text.into()))
            }
            secret => Ok(secret),
        }
    }

    pub(crate) fn key_source(&self) -> CommResult<KeySource> {
        Ok(match self.secret()? {
            Some(_) => KeySource::Secret,
            None if self.insecure => KeySource::Nothing,
            None => KeySource::File(self.key_file.path()?),
        })
    }

    /// A job `within_process` shares its key with no other process, so it takes a random one and
    /// needs no file.
    pub(crate) fn security(&self, within_process: bool) -> CommResult<Security> {
        let key = match self.secret()? {
            Some(secret) => Key::derive(secret, Origin::Secret),
            None if within_process => {
                let secret = random::bytes::<32>().map_err(|error| {
                    CommError::InvalidConfig(format!("cannot draw a secret: {error}"))
                })?;
                Key::derive(&secret, Origin::Secret)
            }
            None if self.insecure => Key::derive(&[], Origin::Insecure),
            None => Key::derive(&self.key_file.secret()?, Origin::KeyFile),
        };
        Ok(Security { key, encrypted: self.encrypted })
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
    /// A name may resolve differently here than on other hosts, as to 127.0.1.1, and an interface
    /// is a second way in. Then it listens on all addresses.
    pub(crate) fn listen(&self, address: &str) -> CommResult<TcpListener> {
        let (host, port) = address::split(address)?;
        if address::is_name(host) || self.interface.is_some() {
            return listen_everywhere(port);
        }
        let resolved = address.to_socket_addrs().map_err(|error| cannot_listen(address, error))?;
        let mut outcome = Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address"));
        for resolved in resolved {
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
