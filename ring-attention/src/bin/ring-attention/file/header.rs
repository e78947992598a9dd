//! The table of contents of a safetensors file, or what the file is instead.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use safetensors::tensor::Metadata;

use crate::failure::{Failure, Result, require};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// Parsing takes many times a header's size in memory, and an input has only a few tensors.
const MAX_PARSED: u64 = 4 << 20;

const FROM_TORCH: &str = "convert it with safetensors.torch.save_file({n: t.contiguous() for n, t in \
                          torch.load(PATH).items()}, \"input.safetensors\")";
const FROM_NUMPY: &str = "convert it with safetensors.numpy.save_file({n: a.copy(order=\"C\") for n, \
                          a in numpy.load(PATH).items()}, \"input.safetensors\")";
const FROM_ARRAYS: &str = "save q, k and v together with safetensors.numpy.save_file({\"q\": q, \
                           \"k\": k, \"v\": v}, \"input.safetensors\")";

pub(super) fn unreadable(path: &Path, error: io::Error) -> Failure {
    Failure::input(format!("cannot read {}: {error}", path.display()))
}

/// Text from a file, cut to a length that suits a message.
pub(super) fn brief(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

pub(super) struct Header {
    pub(super) tensors: Metadata,
    /// Where in the file their data starts.
    pub(super) data_start: u64,
}

pub(super) fn read(path: &Path) -> Result<Header> {
    let (name, unreadable) = (path.display(), |error| unreadable(path, error));
    // Asked first, because opening a pipe waits for its writer.
    let facts = fs::metadata(path).map_err(unreadable)?;
    require!(!facts.is_dir(), "{name} is a folder, not a safetensors file");
    require!(facts.is_file(), "{name} is a pipe or a device; the ranks need a regular file");
    let size = facts.len();
    require!(size > 0, "{name} is empty");

    let mut file = File::open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    file.by_ref().take(512).read_to_end(&mut bytes).map_err(unreadable)?;
    let length = bytes.first_chunk().map(|&word| u64::from_le_bytes(word));
    let opens_json = bytes.get(8).is_none_or(|byte| b"{ \n".contains(byte));
    let Some(length) = length.filter(|&length| length <= MAX_HEADER && opens_json) else {
        let unknown = if size < 8 {
            "truncated, or not a safetensors file"
        } else {
            "not a safetensors file"
        };
        return Err(Failure::input(format!(
            "{name} is {}",
            identify(&bytes).unwrap_or(unknown.into())
        )));
    };
    let start = 8 + length;
    require!(
        size >= start,
        "{name} is truncated: it has {size} bytes, and its header alone needs {start}"
    );
    require!(
        length <= MAX_PARSED,
        "{name} has a header of {length} bytes, past the limit of {MAX_PARSED}"
    );

    file.take(start.saturating_sub(bytes.len() as u64))
        .read_to_end(&mut bytes)
        .map_err(unreadable)?;
    let json = bytes.get(8..start as usize).unwrap_or_default();
    let tensors: Metadata = serde_json::from_slice(json).map_err(|error| {
        let error = brief(&error.to_string());
        Failure::input(format!("{name} has a damaged safetensors header: {error}"))
    })?;
    let needed = start.saturating_add(tensors.data_len() as u64);
    require!(
        size >= needed,
        "{name} is truncated: it has {size} bytes, and its tensors need {needed}"
    );
    require!(size == needed, "{name} is damaged: {} bytes follow its last tensor", size - needed);
    Ok(Header { tensors, data_start: start })
}

/// What a file that starts so is, and how to get safetensors from it.
fn identify(start: &[u8]) -> Option<String> {
    let has = |word: &[u8]| start.windows(word.len()).any(|window| window == word);
    let (what, advice) = match start {
        [b'P', b'K', 3, 4, ..] if has(b".npy") => ("a NumPy .npz archive", FROM_NUMPY),
        [b'P', b'K', 3, 4, ..] if has(b".pkl") => ("a PyTorch .pt file", FROM_TORCH),
        [b'P', b'K', 3, 4, ..] => ("a zip archive", "unpack it first"),
        [0x80, 2..=5, ..] => ("a pickle or an old PyTorch .pt file", FROM_TORCH),
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => ("a single NumPy .npy array", FROM_ARRAYS),
        [0x1f, 0x8b, ..] => ("a gzip archive", "unpack it first"),
        _ if has(b"git-lfs") => ("a Git LFS pointer", "fetch the real file with `git lfs pull`"),
        _ if start.trim_ascii_start().starts_with(b"<") => ("a web page", "download the raw file"),
        _ => return None,
    };
    Some(format!("{what}, not a safetensors file: {advice}"))
}
