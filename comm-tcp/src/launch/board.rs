//! Places, kept by a launcher, where rank 0 can leave its address for the others.

use std::{
    fmt,
    fs::{self, File},
    io::{self, Read, Write},
    path::PathBuf,
    time::Duration,
};

use super::store::Store;

/// Bytes in the longest notice, or other answer of a launcher.
pub(super) const LIMIT: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Board {
    /// The `TCPStore` of torchrun's agent.
    Store { address: String, key: String },
    /// A file in a folder of the job's own.
    File(PathBuf),
    /// The key-value store behind the descriptor of a PMI-1 process manager.
    #[cfg(unix)]
    Pmi(i32),
}

pub(crate) trait Open {
    fn post(&mut self, notice: &str) -> io::Result<()>;

    /// The notice, if there is one yet. It may be an earlier launch's, and be replaced.
    fn read(&mut self) -> io::Result<Option<String>>;
}

impl Board {
    /// No call on the open board waits for longer than `timeout`.
    pub(crate) fn open(&self, timeout: Duration) -> io::Result<Box<dyn Open>> {
        Ok(match self {
            Self::Store { address, key } => Box::new(Store::connect(address, key, timeout)?),
            Self::File(path) => Box::new(NoticeFile { path: path.clone(), posted: false }),
            #[cfg(unix)]
            Self::Pmi(descriptor) => Box::new(super::pmi::Pmi::connect(*descriptor, timeout)?),
        })
    }
}

impl fmt::Display for Board {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Store { address, .. } => write!(f, "an address kept by torchrun on {address}"),
            Self::File(path) => write!(f, "an address kept in {}", path.display()),
            #[cfg(unix)]
            Self::Pmi(_) => f.write_str("an address kept by mpiexec"),
        }
    }
}

struct NoticeFile {
    path: PathBuf,
    posted: bool,
}

impl Open for NoticeFile {
    fn post(&mut self, notice: &str) -> io::Result<()> {
        // The file appears whole, and a link that someone has put in its place is not followed.
        let draft = self.path.with_added_extension(std::process::id().to_string());
        File::create_new(&draft)?.write_all(notice.as_bytes())?;
        self.posted = true;
        fs::rename(draft, &self.path)
    }

    fn read(&mut self) -> io::Result<Option<String>> {
        match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => io::read_to_string(file?.take(LIMIT as u64)).map(Some),
        }
    }
}

impl Drop for NoticeFile {
    fn drop(&mut self) {
        if self.posted {
            // The launcher removes its folder anyway.
            fs::remove_file(&self.path).ok();
        }
    }
}
