//! The stores that launchers provide, in which rank 0 can publish its address for the other ranks.

use std::{
    fmt,
    fs::{self, File},
    io::{self, Read, Write},
    path::PathBuf,
    time::Duration,
};

use super::tcp_store::TcpStore;

/// Bytes in the longest entry of a store, or other answer of a launcher.
pub(super) const LIMIT: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Store {
    /// The `TCPStore` of torchrun's agent.
    Torchrun { address: String, key: String },
    /// A file in a folder of the job's own.
    File(PathBuf),
    /// The key-value store behind the descriptor of a PMI-1 process manager.
    #[cfg(unix)]
    Pmi(i32),
}

/// A connection to a store, for the one entry that holds the address of rank 0.
pub(crate) trait OpenStore {
    fn set(&mut self, entry: &str) -> io::Result<()>;

    /// The entry, if there is one yet. It may be left from an earlier launch, and be replaced
    /// later.
    fn get(&mut self) -> io::Result<Option<String>>;
}

impl Store {
    /// No call on the open store waits for longer than `timeout`.
    pub(crate) fn open(&self, timeout: Duration) -> io::Result<Box<dyn OpenStore>> {
        Ok(match self {
            Self::Torchrun { address, key } => Box::new(TcpStore::connect(address, key, timeout)?),
            Self::File(path) => Box::new(FileStore { path: path.clone(), published: false }),
            #[cfg(unix)]
            Self::Pmi(descriptor) => Box::new(super::pmi::Pmi::connect(*descriptor, timeout)?),
        })
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Torchrun { address, .. } => write!(f, "an address kept by torchrun on {address}"),
            Self::File(path) => write!(f, "an address kept in {}", path.display()),
            #[cfg(unix)]
            Self::Pmi(_) => f.write_str("an address kept by mpiexec"),
        }
    }
}

struct FileStore {
    path: PathBuf,
    published: bool,
}

impl OpenStore for FileStore {
    fn set(&mut self, entry: &str) -> io::Result<()> {
        // Renaming makes the file appear whole, and does not follow a link that someone has put in
        // its place.
        let temporary = self.path.with_added_extension(std::process::id().to_string());
        File::create_new(&temporary)?.write_all(entry.as_bytes())?;
        self.published = true;
        fs::rename(temporary, &self.path)
    }

    fn get(&mut self) -> io::Result<Option<String>> {
        match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => io::read_to_string(file?.take(LIMIT as u64)).map(Some),
        }
    }
}

impl Drop for FileStore {
    fn drop(&mut self) {
        if self.published {
            // The launcher removes its folder anyway.
            fs::remove_file(&self.path).ok();
        }
    }
}
