//! Compiled modules on disk, so that each is compiled once and not by every rank of every run.
//!
//! A file is named for all that went into it, appears whole or not at all, and starts with a checksum.
//! Whatever goes wrong here costs only a compilation.

use std::{
    env,
    fs::{self, DirBuilder, TryLockError},
    hash::{Hash, Hasher},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use rustix::fs::{Mode, OFlags};
use twox_hash::XxHash64;

use crate::error::Result;

/// No module comes near this size.
const MAX_BYTES: u64 = 64 << 20;
/// The longest wait for another's compilation. After that, a rank compiles for itself.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct DiskCache {
    folder: Option<PathBuf>,
}

impl DiskCache {
    /// In `RING_ATTENTION_KERNEL_CACHE`, which turns it off if it is empty, or else among the user's caches.
    pub(super) fn from_environment() -> Self {
        let path = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let folder = match env::var_os("RING_ATTENTION_KERNEL_CACHE") {
            Some(_) => path("RING_ATTENTION_KERNEL_CACHE"),
            None => path("XDG_CACHE_HOME")
                .or_else(|| Some(path("HOME")?.join(".cache")))
                .map(|caches| caches.join("ring-attention/kernels")),
        };
        Self { folder }
    }

    /// The image that was kept for `key`, or else the one that `compile` makes, which is then kept.
    pub(super) fn get(
        &self,
        key: impl Hash,
        compile: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let Some(folder) = &self.folder else { return compile() };
        let [high, low] = [0, 1].map(|seed| {
            let mut hasher = XxHash64::with_seed(seed);
            key.hash(&mut hasher);
            hasher.finish()
        });
        let entry =
            Entry { folder, path: folder.join(format!("{high:016x}{low:016x}")), seed: low };
        if let Ok(image) = entry.read() {
            return Ok(image);
        }
        let _turn = entry.take_turn();
        if let Ok(image) = entry.read() {
            return Ok(image);
        }
        let image = compile()?;
        if let Err(error) = entry.write(&image) {
            tracing::debug!(%error, folder = %folder.display(), "a compiled kernel is not kept");
        }
        Ok(image)
    }
}

struct Entry<'a> {
    folder: &'a PathBuf,
    path: PathBuf,
    /// It ties the checksum to the name, so that a file under the wrong name counts as damaged.
    seed: u64,
}

/// The right to compile one module. The system ends it if the process dies.
struct Turn {
    path: PathBuf,
    _lock: fs::File,
}

impl Drop for Turn {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

impl Entry<'_> {
    fn checksum(&self, image: &[u8]) -> [u8; 8] {
        XxHash64::oneshot(self.seed, image).to_le_bytes()
    }

    fn read(&self) -> io::Result<Vec<u8>> {
        // It does not wait for the other end of a pipe that has taken the file's place.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut file = fs::File::from(rustix::fs::open(&self.path, flags, Mode::empty())?);
        // The GPU runs what is read, so only this user may have written it.
        let about = file.metadata()?;
        let is_own =
            about.uid() == rustix::process::geteuid().as_raw() && about.mode() & 0o022 == 0;
        if !about.is_file() || !is_own {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let (mut checksum, mut image) = ([0; 8], Vec::new());
        file.read_exact(&mut checksum)?;
        file.take(MAX_BYTES).read_to_end(&mut image)?;
        if checksum == self.checksum(&image) {
            Ok(image)
        } else {
            Err(io::ErrorKind::InvalidData.into())
        }
    }

    /// Makes the folder, and waits for any thread or process that is compiling the same.
    fn take_turn(&self) -> io::Result<Turn> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.folder)?;
        let (path, start) = (self.path.with_extension("lock"), Instant::now());
        let flags =
            OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = fs::File::from(rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR)?);
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < PATIENCE
        {
            thread::sleep(Duration::from_millis(10));
        }
        Ok(Turn { path, _lock: file })
    }

    fn write(&self, image: &[u8]) -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(self.folder)?;
        draft.write_all(&self.checksum(image))?;
        draft.write_all(image)?;
        draft.persist(&self.path)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, fs::Permissions, os::unix::fs::PermissionsExt, path::Path};

    use super::*;

    /// Whether asking for `key` compiles. The image must be right either way.
    fn compiles(folder: &Path, key: &str) -> bool {
        let (compiled, image) = (Cell::new(false), key.repeat(5000).into_bytes());
        let compile = || {
            compiled.set(true);
            thread::sleep(Duration::from_millis(30));
            Ok(image.clone())
        };
        assert_eq!(DiskCache { folder: Some(folder.into()) }.get(key, compile).unwrap(), image);
        compiled.get()
    }

    fn files(folder: &Path) -> Vec<PathBuf> {
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    #[test]
    fn ranks_that_fill_the_kernel_cache_together_compile_each_module_once() {
        let root = tempfile::tempdir().unwrap();
        let folder = &root.path().join("not/yet");
        let compiled = thread::scope(|scope| {
            let rank = |()| scope.spawn(|| ["a", "b", "c"].map(|key| compiles(folder, key)));
            [(); 4].map(rank).map(|rank| rank.join().unwrap())
        });
        assert_eq!(compiled.as_flattened().iter().filter(|&&it| it).count(), 3);
        assert_eq!(files(folder).len(), 3);
        assert_eq!(
            ["a", "b", "c", "d"].map(|key| compiles(folder, key)),
            [false, false, false, true]
        );
    }

    #[test]
    fn a_cached_kernel_that_is_damaged_or_open_to_others_is_compiled_again_and_replaced() {
        let harms: [fn(&Path); 5] = [
            |path| fs::write(path, []).unwrap(),
            |path| fs::write(path, &fs::read(path).unwrap()[..100]).unwrap(),
            |path| fs::write(path, [fs::read(path).unwrap(), vec![1]].concat()).unwrap(),
            |path| fs::set_permissions(path, Permissions::from_mode(0o666)).unwrap(),
            |path| {
                let other = tempfile::tempdir().unwrap();
                compiles(other.path(), "other");
                fs::copy(&files(other.path())[0], path).unwrap();
            },
        ];
        for harm in harms {
            let folder = tempfile::tempdir().unwrap();
            assert!(compiles(folder.path(), "key"));
            harm(&files(folder.path())[0]);
            assert_eq!([(); 2].map(|()| compiles(folder.path(), "key")), [true, false]);
        }
    }

    #[test]
    fn a_kernel_cache_that_cannot_be_written_only_costs_a_compilation() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!([(); 2].map(|()| compiles(&file.path().join("below"), "key")), [true, true]);
    }
}
