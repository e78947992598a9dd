//! The output file, which appears whole or not at all.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use super::Order;
use crate::{
    array::{Array, Scalar},
    failure::{Failure, Result, require},
};

/// A tensor to write.
pub(crate) struct Entry {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) order: Order,
    pub(super) array: Array,
}

pub(crate) struct Output {
    path: PathBuf,
    folder: PathBuf,
}

impl Output {
    /// Checks, before any work is done, that the file can be written and that nothing is lost by it.
    pub(crate) fn create(path: &Path, input: &Path) -> Result<Self> {
        let name = path.display();
        // A link is followed, so that it is its target that is replaced.
        let real = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        require!(
            fs::canonicalize(input).ok().as_ref() != Some(&real),
            "--output {name} is the input file"
        );
        let replaceable = fs::metadata(&real).ok().is_none_or(|facts| facts.is_file());
        let names_a_file = real.file_name().is_some() && !name.to_string().ends_with('/');
        require!(replaceable && names_a_file, "--output {name} is not a regular file");

        let folder =
            real.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        tempfile::tempfile_in(folder)
            .map_err(|e| Failure::input(format!("cannot write {name}: {e}")))?;
        Ok(Self { folder: folder.into(), path: real })
    }

    pub(crate) fn write(self, mut entries: Vec<Entry>) -> Result<()> {
        // Wide elements first keeps every tensor aligned.
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.array.dtype.size()));
        let contents = |file: &File| {
            let mut file = BufWriter::with_capacity(1 << 20, file);
            file.write_all(&header(&entries)?)?;
            for Entry { order, array, .. } in &entries {
                order.rows(array.shape).try_for_each(|index| file.write_all(array.row(index)))?;
            }
            file.into_inner()?.sync_all()
        };
        (self.replace(contents)).map_err(|error| {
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
}

fn header(entries: &[Entry]) -> io::Result<Vec<u8>> {
    let mut end = 0;
    let tensors = entries.iter().map(|Entry { name, shape, array, .. }| {
        let dtype = match array.dtype {
            Scalar::F32 => Dtype::F32,
            Scalar::F16 => Dtype::F16,
            Scalar::BF16 => Dtype::BF16,
            Scalar::F64 => Dtype::F64,
            Scalar::Bool | Scalar::Flag(_) => Dtype::BOOL,
        };
        end += array.bytes.len();
        let data_offsets = (end - array.bytes.len(), end);
        (name.to_string(), TensorInfo { dtype, shape: shape.clone(), data_offsets })
    });
    let mut json =
        serde_json::to_vec(&Metadata::new(None, tensors.collect()).map_err(io::Error::other)?)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
}
