//! A file that appears whole or not at all, and whose place is checked before any work is done.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use crate::failure::{Failure, Result, require};

/// A file that the command has another use for, and that must not be replaced.
#[derive(Clone, Copy)]
pub(crate) struct InUse<'a> {
    /// What a message calls it, as in "the input file".
    pub(crate) role: &'a str,
    pub(crate) path: &'a Path,
}

pub(crate) struct Destination {
    /// As the user gave it.
    pub(crate) name: String,
    /// With links followed, so that it is their target that is replaced.
    path: PathBuf,
    folder: PathBuf,
    /// A file with no name, which holds the space on the disk until the file is written.
    reservation: File,
}

impl Destination {
    /// Fails unless the path that was `given` to this `flag` can be written, and nothing is lost by it.
    pub(crate) fn new(flag: &str, given: &Path, in_use: &[InUse]) -> Result<Self> {
        let name = given.display().to_string();
        let cannot = |error: io::Error| Failure::input(format!("cannot write {name}: {error}"));
        let old = match fs::metadata(given) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            old => Some(old.map_err(cannot)?),
        };
        require!(
            old.is_some() || !given.is_symlink(),
            "{flag} {name} is a link to a file that does not exist"
        );
        // A path forgets a `/` or a `/.` at its end.
        let names_a_file =
            given.file_name().is_some_and(|file| name.ends_with(&*file.to_string_lossy()));
        require!(
            names_a_file && old.as_ref().is_none_or(fs::Metadata::is_file),
            "{flag} {name} is not a regular file"
        );
        let path =
            if old.is_some() { fs::canonicalize(given).map_err(cannot)? } else { given.into() };
        for other in in_use {
            let same = resolve(other.path).is_some_and(|other| Some(other) == resolve(&path));
            require!(!same, "{flag} {name} is the {} file", other.role);
        }
        let folder = folder_of(&path).to_owned();

        if let Some(old) = &old {
            // A rename asks only the folder, so it would replace a file that may not be written.
            require!(!old.permissions().readonly(), "{flag} {name} is read-only");
            File::options().write(true).open(&path).map_err(cannot)?;
            #[cfg(target_os = "linux")]
            linux::check_rename(&path, &folder).map_err(cannot)?;
        }
        let reservation = tempfile::tempfile_in(&folder).map_err(cannot)?;
        Ok(Self { name, path, folder, reservation })
    }

    /// Fails unless there is room for so many `bytes`, which then stay free until the file is written.
    pub(crate) fn reserve(&mut self, bytes: u64) -> Result<()> {
        #[cfg(target_os = "linux")]
        let reserved = linux::reserve(&self.reservation, bytes);
        #[cfg(not(target_os = "linux"))]
        let reserved = self.reservation.set_len(bytes);
        reserved.map_err(|error| Failure::input(format!("cannot write {}: {error}", self.name)))
    }

    /// Writes a draft and renames it. `contents` may be called again, for a second draft.
    pub(crate) fn write(self, contents: impl Fn(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let draft = |file: &File| {
            self.inherit(file)?;
            let mut file = BufWriter::with_capacity(1 << 20, file);
            contents(&mut file)?;
            file.into_inner()?.sync_all()
        };
        let written = self.reservation.set_len(0).and_then(|()| self.replace(draft));
        written.map_err(|error| {
            Failure::other(format!("cannot write {}: {error}", self.path.display()))
        })
    }

    fn replace(&self, contents: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
        let mut names = tempfile::Builder::new();
        names.prefix(".ring-attention-");
        // A file with no name leaves nothing behind if the process is killed while it writes.
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};
            let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
            if let Ok(file) = open(&self.folder, flags, Mode::from(0o666)).map(File::from) {
                contents(&file)?;
                let handle = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
                let link =
                    |path: &Path| Ok(linkat(CWD, &handle, CWD, path, AtFlags::SYMLINK_FOLLOW)?);
                if let Ok(named) = names.make_in(&self.folder, link) {
                    return Ok(named.persist(&self.path)?);
                }
            }
        }
        let named = names.make_in(&self.folder, |path| File::create_new(path))?;
        contents(named.as_file())?;
        Ok(named.persist(&self.path).map(drop)?)
    }

    /// Gives a draft the owner and the mode of the file that it will replace, if there is one.
    fn inherit(&self, draft: &File) -> io::Result<()> {
        let Ok(old) = fs::metadata(&self.path) else { return Ok(()) };
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
            // Only root may give a file away, and only a member to a group.
            fchown(draft, Some(old.uid()), None).ok();
            if fchown(draft, None, Some(old.gid())).is_err() {
                // Another group must not get the rights of the old one.
                let mode = old.mode() & !0o070 | (old.mode() & 0o007) << 3;
                return set_mode(draft, fs::Permissions::from_mode(mode));
            }
        }
        set_mode(draft, old.permissions())
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// The one true name of a file, which need not exist yet as long as its folder does.
fn resolve(path: &Path) -> Option<PathBuf> {
    let in_folder = || Some(fs::canonicalize(folder_of(path)).ok()?.join(path.file_name()?));
    fs::canonicalize(path).ok().or_else(in_folder)
}

/// A file system that has one mode for all files may refuse to set it.
fn set_mode(file: &File, mode: fs::Permissions) -> io::Result<()> {
    if file.metadata()?.permissions() == mode { Ok(()) } else { file.set_permissions(mode) }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::{
        fs::{self, File},
        io,
        os::unix::fs::MetadataExt,
        path::Path,
    };

    use rustix::{
        fs::{
            AtFlags, CWD, FallocateFlags, StatxAttributes, StatxFlags, fallocate, fstatvfs, statx,
        },
        io::Errno,
        process::{Resource, geteuid, getrlimit},
    };

    use crate::console::size;

    /// Fails where a file may be written but not replaced.
    pub(super) fn check_rename(path: &Path, folder: &Path) -> io::Result<()> {
        const STICKY: u32 = 0o1000;
        let (file, folder, user) = (fs::metadata(path)?, fs::metadata(folder)?, geteuid().as_raw());
        if folder.mode() & STICKY != 0 && ![0, file.uid(), folder.uid()].contains(&user) {
            return Err(io::Error::other("in that folder only its owner may replace it"));
        }
        let facts = statx(CWD, path, AtFlags::empty(), StatxFlags::empty());
        if facts.is_ok_and(|facts| facts.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)) {
            return Err(io::Error::other("a mounted file cannot be replaced; mount its folder"));
        }
        Ok(())
    }

    pub(super) fn reserve(file: &File, bytes: u64) -> io::Result<()> {
        // Some file systems give no size at all.
        let disk = fstatvfs(file).ok().filter(|disk| disk.f_blocks > 0);
        let blocks = disk.map(|disk| {
            let free = if geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
            free.saturating_mul(disk.f_frsize)
        });
        // Passing the first of these kills the process, so it cannot be left to the attempt.
        let limits = [
            ("the limit on a file's size (ulimit -f) is", getrlimit(Resource::Fsize).current),
            ("the disk has", blocks),
        ];
        for (name, most) in limits {
            if let Some(most) = most.filter(|&most| most < bytes) {
                let [bytes, most] = [bytes, most].map(|bytes| size(bytes as f64));
                return Err(io::Error::other(format!("it needs {bytes}, but {name} {most}")));
            }
        }
        // This also meets a quota. Not every file system can do it.
        match fallocate(file, FallocateFlags::empty(), 0, bytes) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(error.into()),
            _ => Ok(()),
        }
    }
}
