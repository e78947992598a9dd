//! The place of the output file, checked before any work is done.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use crate::failure::{Failure, Result, require};

pub(super) struct Destination {
    /// With links followed, so that it is their target that is replaced.
    pub(super) path: PathBuf,
    pub(super) folder: PathBuf,
    /// A file with no name, which holds the space on the disk until it is dropped.
    pub(super) reservation: Option<File>,
}

impl Destination {
    /// Fails unless so many `bytes` can be written there, and nothing is lost by it.
    pub(super) fn new(given: &Path, input: &Path, bytes: u64) -> Result<Self> {
        let name = given.display().to_string();
        let cannot = |error: io::Error| Failure::input(format!("cannot write {name}: {error}"));
        let old = match fs::metadata(given) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            old => Some(old.map_err(cannot)?),
        };
        require!(
            old.is_some() || !given.is_symlink(),
            "--output {name} is a link to a file that does not exist"
        );
        // A path forgets a `/` or a `/.` at its end.
        let names_a_file =
            given.file_name().is_some_and(|file| name.ends_with(&*file.to_string_lossy()));
        require!(
            names_a_file && old.as_ref().is_none_or(fs::Metadata::is_file),
            "--output {name} is not a regular file"
        );
        let path =
            if old.is_some() { fs::canonicalize(given).map_err(cannot)? } else { given.into() };
        require!(
            fs::canonicalize(input).ok().as_ref() != Some(&path),
            "--output {name} is the input file"
        );
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        let folder = folder.unwrap_or(Path::new(".")).to_owned();

        if let Some(old) = &old {
            // A rename asks only the folder, so it would replace a file that may not be written.
            require!(!old.permissions().readonly(), "--output {name} is read-only");
            File::options().write(true).open(&path).map_err(cannot)?;
            #[cfg(target_os = "linux")]
            linux::check_rename(&path, &folder).map_err(cannot)?;
        }
        let reservation = tempfile::tempfile_in(&folder).map_err(cannot)?;
        #[cfg(target_os = "linux")]
        linux::reserve(&reservation, bytes).map_err(cannot)?;
        #[cfg(not(target_os = "linux"))]
        reservation.set_len(bytes).map_err(cannot)?;
        Ok(Self { path, folder, reservation: Some(reservation) })
    }

    /// Gives a draft the owner and the mode of the file that it will replace, if there is one.
    pub(super) fn inherit(&self, draft: &File) -> io::Result<()> {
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

    use crate::memory::size;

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
