//! The output file, which appears whole or not at all.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use super::{Order, destination::Destination};
use crate::{
    array::{Array, Scalar},
    failure::{Failure, Result},
};

/// A tensor to write.
pub(crate) struct Entry {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) order: Order,
    pub(super) array: Array,
}

/// More than the header of the few results can take.
const HEADER: u64 = 2048;

pub(crate) struct Output(Destination);

impl Output {
    /// Checks, before any work is done, that tensors of so many `bytes` can be written.
    pub(crate) fn create(path: &Path, input: &Path, bytes: u64) -> Result<Self> {
        Destination::new(path, input, bytes.saturating_add(HEADER)).map(Self)
    }

    pub(crate) fn write(mut self, mut entries: Vec<Entry>) -> Result<()> {
        // Wide elements first keeps every tensor aligned.
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.array.dtype.size()));
        drop(self.0.reservation.take());
        let contents = |file: &File| {
            self.0.inherit(file)?;
            let mut file = BufWriter::with_capacity(1 << 20, file);
            file.write_all(&header(&entries)?)?;
            for Entry { order, array, .. } in &entries {
                order.rows(array.shape).try_for_each(|index| file.write_all(array.row(index)))?;
            }
            file.into_inner()?.sync_all()
        };
        (self.replace(contents)).map_err(|error| {
            Failure::other(format!("cannot write {}: {error}", self.0.path.display()))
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
            if let Ok(file) = open(&self.0.folder, flags, Mode::from(0o666)).map(File::from) {
                contents(&file)?;
                let handle = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
                let link =
                    |path: &Path| Ok(linkat(CWD, &handle, CWD, path, AtFlags::SYMLINK_FOLLOW)?);
                if let Ok(named) = names.make_in(&self.0.folder, link) {
                    return Ok(named.persist(&self.0.path)?);
                }
            }
        }
        let named = names.make_in(&self.0.folder, |path| File::create_new(path))?;
        contents(named.as_file())?;
        Ok(named.persist(&self.0.path).map(drop)?)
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
