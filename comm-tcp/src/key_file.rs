//! The secret of a user who gives none: random text in a file that nobody else can read.

use std::{
    env,
    fs::{File, Metadata},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use comm_core::{CommError, CommResult};
use tempfile::NamedTempFile;

use crate::{open_files, random};

const NAME: &str = ".comm-tcp-key";
const BYTES: std::ops::RangeInclusive<usize> = 32..=4096;

/// Where the file may be. The first place that has it, or can take it, counts.
#[derive(Clone, Debug)]
pub(crate) struct KeyFile {
    places: Vec<PathBuf>,
}

impl KeyFile {
    /// Where `COMM_KEY_FILE` says. Otherwise it is in the home folder, which hosts may share, and
    /// failing that in the temporary folder, which serves one host.
    pub(crate) fn from_environment() -> Self {
        if let Some(path) = env::var_os("COMM_KEY_FILE").filter(|path| !path.is_empty()) {
            return Self { places: vec![path.into()] };
        }
        let home = env::home_dir().map(|home| home.join(NAME));
        let temporary = env::temp_dir().join(format!("{NAME}-{}", owner::id()));
        Self { places: home.into_iter().chain([temporary]).collect() }
    }

    /// The secret, which this makes if there is none yet.
    pub(crate) fn secret(&self) -> CommResult<Vec<u8>> {
        self.search(|path| {
            let Some(secret) = read(path)? else {
                create(path).map_err(KeyFileError::Unavailable)?;
                return read(path)?
                    .ok_or(KeyFileError::Unavailable(io::ErrorKind::NotFound.into()));
            };
            Ok(secret)
        })
    }

    /// Where the secret is or would be made. This leaves nothing behind.
    pub(crate) fn path(&self) -> CommResult<PathBuf> {
        self.search(|path| {
            if read(path)?.is_none() {
                temporary_file(path).map_err(KeyFileError::Unavailable)?;
            }
            Ok(path.to_owned())
        })
    }

    fn search<T>(&self, attempt: impl Fn(&Path) -> Result<T, KeyFileError>) -> CommResult<T> {
        let mut problems = Vec::new();
        for (index, path) in self.places.iter().enumerate() {
            // Under `sudo`, the home folder can be another user's, who must not find our file
            // there.
            let is_foreign = |folder: Metadata| !owner::owns(&folder);
            if index + 1 < self.places.len() && folder(path).metadata().is_ok_and(is_foreign) {
                continue;
            }
            match attempt(path) {
                Ok(found) => return Ok(found),
                Err(KeyFileError::Unavailable(error)) => {
                    problems.push(format!("{}: {}", path.display(), open_files::explain(error)));
                }
                Err(KeyFileError::Unfit(why)) => {
                    return Err(CommError::InvalidConfig(format!(
                        "the key file {} {why}: delete it to get a new one, or set COMM_SECRET",
                        path.display()
                    )));
                }
            }
        }
        Err(CommError::InvalidConfig(format!(
            "there is no key file, and none can be made ({}): set COMM_SECRET to the same long \
             random text on every rank",
            problems.join("; ")
        )))
    }
}

enum KeyFileError {
    /// The next place may do.
    Unavailable(io::Error),
    /// There is a file, but it must not be used. Passing over it would hide that from its owner.
    Unfit(String),
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn read(path: &Path) -> Result<Option<Vec<u8>>, KeyFileError> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(KeyFileError::Unavailable(error)),
        Ok(_) => {}
    }
    let unreadable =
        |error| KeyFileError::Unfit(format!("cannot be read ({})", open_files::explain(error)));
    // The checks are on the open file, which nobody can swap any more.
    let file = owner::open(path).map_err(unreadable)?;
    if !owner::is_private(&file.metadata().map_err(unreadable)?) {
        return Err(KeyFileError::Unfit(
            "is not a file of this user's that no other can use".into(),
        ));
    }
    let mut text = Vec::new();
    file.take(*BYTES.end() as u64 + 1).read_to_end(&mut text).map_err(unreadable)?;
    // Without its line end, it is the same secret as `COMM_SECRET=$(cat FILE)`.
    let secret = text.trim_ascii_end();
    if text.len() > *BYTES.end() || secret.len() < *BYTES.start() {
        return Err(KeyFileError::Unfit(format!(
            "must have {} to {} bytes",
            BYTES.start(),
            BYTES.end()
        )));
    }
    Ok(Some(secret.to_vec()))
}

fn temporary_file(path: &Path) -> io::Result<NamedTempFile> {
    let temporary_file = NamedTempFile::with_prefix_in(NAME, folder(path))?;
    if !owner::is_private(&temporary_file.as_file().metadata()?) {
        return Err(io::Error::other("its file system cannot keep a file private"));
    }
    Ok(temporary_file)
}

/// The file appears whole, and of ranks that race to make it, all end up with the winner's.
fn create(path: &Path) -> io::Result<()> {
    let mut temporary_file = temporary_file(path)?;
    let text = random::secret()?;
    writeln!(temporary_file, "{text}")?;
    temporary_file.as_file().sync_all()?;
    match temporary_file.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => Ok(()),
    }
}

#[cfg(unix)]
mod owner {
    use std::os::unix::fs::MetadataExt;

    use rustix::fs::{Mode, OFlags};

    use super::{File, Metadata, Path, io};

    pub(super) fn id() -> u32 {
        rustix::process::geteuid().as_raw()
    }

    pub(super) fn owns(metadata: &Metadata) -> bool {
        metadata.uid() == id()
    }

    pub(super) fn is_private(metadata: &Metadata) -> bool {
        metadata.is_file() && owns(metadata) && metadata.mode() & 0o077 == 0
    }

    /// Another user may have put a link or a pipe in the temporary folder.
    pub(super) fn open(path: &Path) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
    }
}

/// On Windows, the home folder and the temporary one are the user's own.
#[cfg(not(unix))]
mod owner {
    use super::{File, Metadata, Path, io};

    pub(super) fn id() -> u32 {
        0
    }

    pub(super) fn owns(_: &Metadata) -> bool {
        true
    }

    pub(super) fn is_private(metadata: &Metadata) -> bool {
        metadata.is_file()
    }

    pub(super) fn open(path: &Path) -> io::Result<File> {
        File::open(path)
    }
}

#[cfg(test)]
#[cfg(unix)]
mod tests {
    use std::{
        fs::{self, Permissions},
        os::unix::fs::{PermissionsExt, symlink},
        sync::{Arc, Barrier},
    };

    use comm_core::conformance::on_each_rank;
    use tempfile::TempDir;

    use super::*;

    fn among(folder: &TempDir, names: &[&str]) -> KeyFile {
        KeyFile { places: names.iter().map(|name| folder.path().join(name)).collect() }
    }

    #[test]
    fn ranks_that_race_to_make_it_get_one_private_file() {
        let secrets = [(); 2].map(|()| {
            let (folder, start) = (TempDir::new().unwrap(), Arc::new(Barrier::new(16)));
            let secrets = on_each_rank(vec![among(&folder, &["key"]); 16], move |file| {
                start.wait();
                file.secret().unwrap()
            });
            assert!(secrets.iter().all(|secret| secret.len() == 64 && *secret == secrets[0]));
            let files = fs::read_dir(folder.path()).unwrap().flatten();
            let modes = files.map(|file| file.metadata().unwrap().permissions().mode() & 0o777);
            assert_eq!(modes.collect::<Vec<_>>(), [0o600]);
            secrets
        });
        assert_ne!(secrets[0], secrets[1]);
    }

    #[test]
    fn a_place_that_cannot_take_it_gives_way_to_the_next() {
        let folder = TempDir::new().unwrap();
        let file = among(&folder, &["no-home/key", "spare"]);
        assert_eq!(file.path().unwrap(), folder.path().join("spare"));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        assert_eq!(file.secret().unwrap(), among(&folder, &["spare"]).secret().unwrap());

        let error = among(&folder, &["no-home/key"]).secret().unwrap_err().to_string();
        assert!(error.contains("no-home/key") && error.contains("set COMM_SECRET"), "{error}");
    }

    #[test]
    fn a_file_that_others_could_know_is_refused_by_name() {
        let folder = TempDir::new().unwrap();
        let path = |name| folder.path().join(name);
        for (name, bytes, mode) in
            [("good", 64, 0o400), ("shared", 64, 0o640), ("short", 8, 0o600), ("long", 5000, 0o600)]
        {
            fs::write(path(name), "k".repeat(bytes)).unwrap();
            fs::set_permissions(path(name), Permissions::from_mode(mode)).unwrap();
        }
        symlink(path("good"), path("link")).unwrap();
        fs::create_dir(path("folder")).unwrap();
        assert_eq!(among(&folder, &["good"]).secret().unwrap(), [b'k'; 64]);
        for name in ["shared", "short", "long", "link", "folder"] {
            let error = among(&folder, &[name, "good"]).secret().unwrap_err().to_string();
            assert!(
                error.starts_with(&format!("the key file {}", path(name).display())),
                "{error}"
            );
        }
    }
}
