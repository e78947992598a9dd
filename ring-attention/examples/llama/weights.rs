//! Reading safetensors files into f32 parameters, a tensor at a time.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use burn::{
    module::{Param, ParamId},
    nn::Linear,
    tensor::{DType, Device, Tensor, TensorData},
};
use indicatif::ProgressBar;
use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};
use twox_hash::XxHash64;

use crate::{report::progress, source::Source};

pub(crate) const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Where each parameter came from, so that it can be saved there again.
pub(crate) type Names = HashMap<ParamId, Name>;

pub(crate) struct Name {
    pub(crate) text: String,
    /// PyTorch keeps a projection as `[to, from]`, and Burn as `[from, to]`.
    pub(crate) transposed: bool,
}

pub(crate) struct Weights {
    /// Each tensor's file, the place in it where the data start, and its entry in the header.
    unread: BTreeMap<String, (PathBuf, u64, TensorInfo)>,
    pub(crate) device: Device,
    names: Names,
    fingerprint: u64,
    bar: ProgressBar,
}

impl Weights {
    pub(crate) fn open(source: &Source, device: &Device, show_progress: bool) -> Result<Self> {
        let mut unread = BTreeMap::new();
        for path in files(source)? {
            let (start, header) =
                header(&path).with_context(|| format!("cannot read {}", path.display()))?;
            for (name, info) in header.tensors() {
                unread.insert(name, (path.clone(), start, info.clone()));
            }
        }
        // Old checkpoints store what `config.json` already says.
        unread.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        let bar = progress(show_progress, "loading", unread.len());
        Ok(Self { unread, device: device.clone(), names: Names::new(), fingerprint: 0, bar })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.unread.contains_key(name)
    }

    pub(crate) fn param<const D: usize>(
        &mut self,
        name: &str,
        shape: [usize; D],
    ) -> Result<Param<Tensor<D>>> {
        let tensor = self.read(name, shape)?;
        Ok(self.named(tensor, name, false))
    }

    /// It has a bias if the checkpoint has one for it.
    pub(crate) fn linear(&mut self, name: &str, from: usize, to: usize) -> Result<Linear> {
        let (weight, bias) = (format!("{name}.weight"), format!("{name}.bias"));
        let tensor = self.read(&weight, [to, from])?.transpose();
        let bias = self.has(&bias).then(|| self.param(&bias, [to])).transpose()?;
        Ok(Linear { weight: self.named(tensor, &weight, true), bias })
    }

    /// Checks that the model has used every tensor. Returns their names and a hash of their bytes.
    pub(crate) fn finish(self) -> Result<(Names, u64)> {
        if let Some(name) = self.unread.keys().next() {
            bail!("the weights have {name}, for which the model of config.json has no place");
        }
        Ok((self.names, self.fingerprint))
    }

    fn named<const D: usize>(
        &mut self,
        tensor: Tensor<D>,
        name: &str,
        transposed: bool,
    ) -> Param<Tensor<D>> {
        let param = Param::from_tensor(tensor);
        self.names.insert(param.id, Name { text: name.into(), transposed });
        param
    }

    fn read<const D: usize>(&mut self, name: &str, shape: [usize; D]) -> Result<Tensor<D>> {
        let entry = self.unread.remove(name);
        let (path, start, info) = entry.with_context(|| format!("the weights have no {name}"))?;
        let stored = &info.shape;
        ensure!(*stored == shape, "{name} has shape {stored:?}, but config.json needs {shape:?}");
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => bail!("{name} is {other}, not F32, F16 or BF16"),
        };
        let (first, end) = info.data_offsets;
        let mut bytes = vec![0; end - first];
        let read = File::open(&path).and_then(|mut file| {
            file.seek(SeekFrom::Start(start + first as u64))?;
            file.read_exact(&mut bytes)
        });
        read.with_context(|| format!("cannot read {name} from {}", path.display()))?;
        self.fingerprint = XxHash64::oneshot(self.fingerprint, &bytes);
        self.bar.inc(1);
        let data = TensorData::from_bytes_vec(bytes, shape, dtype);
        Ok(Tensor::from_data(data, (&self.device, DType::F32)))
    }
}

/// The one file of weights, or those that the index lists.
fn files(source: &Source) -> Result<Vec<PathBuf>> {
    let whole =
        if source.at_hand(INDEX).is_some() { source.at_hand(WHOLE) } else { source.find(WHOLE)? };
    if let Some(path) = whole {
        return Ok(vec![path]);
    }
    ensure!(source.find(INDEX)?.is_some(), "{source} has neither {WHOLE} nor {INDEX}");
    let index = source.json(INDEX)?;
    let map = index["weight_map"].as_object().with_context(|| format!("{INDEX} lists nothing"))?;
    let files: BTreeSet<_> = map.values().filter_map(|file| file.as_str()).collect();
    let get = |file: &str| {
        ensure!(Path::new(file).file_name() == Some(file.as_ref()), "{INDEX} lists a path: {file}");
        source.get(file)
    };
    files.into_iter().map(get).collect()
}

/// Where the data start, and what they hold.
fn header(path: &Path) -> Result<(u64, Metadata)> {
    let (mut file, mut start) = (File::open(path)?, [0; 8]);
    let size = file.metadata()?.len();
    ensure!(size >= 8, "it is {}", if size == 0 { "empty" } else { "truncated" });
    file.read_exact(&mut start)?;
    ensure!(&start != b"version ", "it is a Git LFS pointer: run `git lfs pull`");
    let length = u64::from_le_bytes(start);
    ensure!(length <= (size - 8).min(100 << 20), "it is truncated, or not a safetensors file");
    let mut json = vec![0; length as usize];
    file.read_exact(&mut json)?;
    let header: Metadata = serde_json::from_slice(&json).context("its header is not valid")?;
    ensure!(header.data_len() as u64 <= size - 8 - length, "it is truncated");
    Ok((8 + length, header))
}
