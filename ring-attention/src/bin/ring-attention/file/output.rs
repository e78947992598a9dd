//! The safetensors file that `run` writes.

use std::{io, path::Path};

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use super::destination::{Destination, InUse};
use crate::{
    array::{Array, Scalar},
    failure::Result,
    order::Order,
};

/// A tensor to write.
pub(crate) struct Entry {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) order: Order,
    pub(super) array: Array,
}

impl Entry {
    /// A tensor of one axis.
    pub(crate) fn list(name: &str, values: &[f32]) -> Result<Self> {
        let (bytes, order) = (bytemuck::cast_slice(values), Order::Bhsd);
        let array = Array::copy_of(bytes, Scalar::F32, [1, 1, 1, values.len()], order)?;
        Ok(Self { name: name.into(), shape: vec![values.len()], order, array })
    }
}

/// More than the header of the few results can take.
const HEADER: u64 = 2048;

pub(crate) struct Output(Destination);

impl Output {
    /// Checks, before any work is done, that tensors of so many `bytes` can be written.
    pub(crate) fn create(path: &Path, input: &Path, bytes: u64) -> Result<Self> {
        let input = InUse { role: "input", path: input };
        let mut destination = Destination::new("--output", path, &[input])?;
        destination.reserve(bytes.saturating_add(HEADER))?;
        Ok(Self(destination))
    }

    pub(crate) fn write(self, mut entries: Vec<Entry>) -> Result<()> {
        // Wide elements first keeps every tensor aligned.
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.array.dtype.size()));
        self.0.write(|file| {
            file.write_all(&header(&entries)?)?;
            for Entry { order, array, .. } in &entries {
                order.rows(array.shape).try_for_each(|index| file.write_all(array.row(index)))?;
            }
            Ok(())
        })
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
