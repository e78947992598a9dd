//! The tensors of a file by their proper names, and their bytes.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, Read},
    path::Path,
};

use safetensors::Dtype;

use super::{
    header::{self, Header, brief, unreadable},
    names,
    stamp::Stamped,
};
use crate::{
    array::Scalar,
    failure::{Failure, Result, require},
    memory,
};

/// No tensor has more, and a message must stay short enough to show a shape.
const MAX_AXES: usize = 8;

pub(super) struct Stored {
    /// As the file spells it.
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    dtype: Dtype,
    start: u64,
    bytes: usize,
}

impl Stored {
    fn wrong_dtype(&self, expected: &str) -> Failure {
        let (name, dtype) = (&self.name, self.dtype.to_string().to_lowercase());
        Failure::input(format!("{name} is {dtype}, but must be {expected}"))
    }

    pub(super) fn flag(&self) -> Result<Scalar> {
        use Dtype::{BOOL, I8, I16, I32, I64, U8, U16, U32, U64};
        match self.dtype {
            BOOL | I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64 => {
                Ok(Scalar::Flag(self.dtype.bitsize() / 8))
            }
            _ => {
                Err(self.wrong_dtype("bool, or integers 0 and 1; an additive mask is called bias"))
            }
        }
    }

    pub(super) fn float(&self) -> Result<Scalar> {
        match self.dtype {
            Dtype::F32 => Ok(Scalar::F32),
            Dtype::F16 => Ok(Scalar::F16),
            Dtype::BF16 => Ok(Scalar::BF16),
            Dtype::F64 => Ok(Scalar::F64),
            _ => Err(self.wrong_dtype("f32, f16, bf16 or f64")),
        }
    }
}

pub(super) struct Store {
    pub(super) file: Stamped,
    tensors: BTreeMap<&'static str, Stored>,
}

impl Store {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = Stamped::new(path)?;
        let header = header::read(path);
        let Header { tensors: contents, data_start } = file.verify().and(header)?;
        let mut tensors = BTreeMap::new();
        for (name, info) in contents.tensors().into_iter().collect::<BTreeMap<_, _>>() {
            let Some(proper) = names::proper(&name, info) else {
                let (path, name, known) = (path.display(), brief(&name), names::known());
                return Err(Failure::input(format!(
                    "{path} has a tensor named {name:?}; the known names are {known}"
                )));
            };
            let axes = info.shape.len();
            require!(axes <= MAX_AXES, "{name} has {axes} axes, and no input has more than 4");
            let (shape, (from, to)) = (info.shape.clone(), info.data_offsets);
            let stored = Stored {
                name: name.clone(),
                shape,
                dtype: info.dtype,
                start: data_start + from as u64,
                bytes: to - from,
            };
            if let Some(twin) = tensors.insert(proper, stored) {
                let (path, twin) = (path.display(), twin.name);
                return Err(Failure::input(format!(
                    "{path} has {proper} twice: as {twin} and as {name}"
                )));
            }
        }
        Ok(Self { file, tensors })
    }

    pub(super) fn get(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(name)
    }

    pub(super) fn need(&self, name: &str) -> Result<&Stored> {
        let missing = || {
            format!("{} has no tensor {name}; q, k and v are required", self.file.path.display())
        };
        self.get(name).ok_or_else(|| Failure::input(missing()))
    }

    /// Lends a reader of the tensor, and fails if the file is no longer the one that was opened.
    pub(super) fn read<T>(
        &self,
        tensor: &Stored,
        read: impl FnOnce(Reader) -> Result<T>,
    ) -> Result<T> {
        let path = &self.file.path;
        self.file
            .read(|file| read(Reader { path, tensor, file: BufReader::new(file), position: 0 }))
    }

    /// All the values of an integer tensor. Those that do not fit `T` are refused as negative.
    pub(super) fn integers<T: TryFrom<i64>>(&self, tensor: &Stored) -> Result<Vec<T>> {
        const LIMIT: usize = 1 << 31;
        /// Bytes in the copies of a value that exist while the masks are checked.
        const PER_INTEGER: f64 = 32.0;
        let size = match tensor.dtype {
            Dtype::I32 => 4,
            Dtype::I64 => 8,
            _ => return Err(tensor.wrong_dtype("i32 or i64")),
        };
        require!(tensor.bytes <= LIMIT, "{} is larger than the limit of 2 GiB", tensor.name);
        memory::admit_reading(&tensor.name, (tensor.bytes / size) as f64 * PER_INTEGER)?;
        let mut bytes = vec![0; tensor.bytes];
        self.read(tensor, |mut reader| reader.read(0, &mut bytes))?;
        let value = |bytes: &[u8]| {
            use bytemuck::pod_read_unaligned as read;
            let value = if size == 4 { read::<i32>(bytes).into() } else { read::<i64>(bytes) };
            let negative = |_| {
                Failure::input(format!("{} holds {value}, but must not be negative", tensor.name))
            };
            T::try_from(value).map_err(negative)
        };
        bytes.chunks_exact(size).map(value).collect()
    }
}

/// Reads parts of one tensor, fastest in rising order.
pub(super) struct Reader<'a> {
    path: &'a Path,
    pub(super) tensor: &'a Stored,
    file: BufReader<File>,
    position: u64,
}

impl Reader<'_> {
    pub(super) fn read(&mut self, offset: u64, target: &mut [u8]) -> Result<()> {
        let start = self.tensor.start + offset;
        let mut read = || -> io::Result<()> {
            self.file.seek_relative(start.wrapping_sub(self.position) as i64)?;
            self.file.read_exact(target)
        };
        read().map_err(|error| unreadable(self.path, error))?;
        self.position = start + target.len() as u64;
        Ok(())
    }
}
