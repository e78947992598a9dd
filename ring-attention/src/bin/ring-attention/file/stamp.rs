//! Whether all that is read of the input comes from one version of one file.

use std::{
    fs::{self, File},
    hash::{Hash, Hasher},
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
};

use ring_attention_engine::{
    Rank,
    comm_core::{Collectives, Communicator},
};
use twox_hash::XxHash64;

use super::header::unreadable;
use crate::failure::{Failure, Result, require};

/// A file, as it was when it was first looked at.
pub(super) struct Stamped {
    pub(super) path: PathBuf,
    stamp: u64,
}

impl Stamped {
    pub(super) fn new(path: &Path) -> Result<Self> {
        let facts = fs::metadata(path).map_err(|error| unreadable(path, error))?;
        Ok(Self { path: path.into(), stamp: stamp(&facts) })
    }

    /// Runs `read`, and fails if the file has changed by its end. That is then the reason given, because
    /// what `read` made of a changing file means nothing.
    pub(super) fn read<T>(&self, read: impl FnOnce(File) -> Result<T>) -> Result<T> {
        self.verify()?;
        let file = File::open(&self.path).map_err(|error| unreadable(&self.path, error));
        let outcome = file.and_then(read);
        self.verify().and(outcome)
    }

    pub(super) fn verify(&self) -> Result<()> {
        require!(
            fs::metadata(&self.path).is_ok_and(|facts| stamp(&facts) == self.stamp),
            "{} changed while it was being read: run again once it is written",
            self.path.display()
        );
        Ok(())
    }

    /// Collective. Fails unless every rank's file has the same contents.
    ///
    /// Ranks of one host that have the same stamp have the same file. So one rank reads each copy, and
    /// none does if there is only one.
    pub(super) fn compare_copies(&self, engine: &Rank) -> Result<()> {
        self.verify()?;
        let stamps = engine.all_gather(vec![self.stamp])?;
        let copies: Vec<_> = engine.group().hosts().into_iter().zip(stamps).collect();
        if copies.iter().all(|copy| *copy == copies[0]) {
            return Ok(());
        }
        let reads = !copies[..engine.rank()].contains(&copies[engine.rank()]);
        let own = reads.then(|| self.read(|file| self.digest(file))).transpose()?;
        let digests = engine.all_gather(Vec::from_iter(own))?;
        match digests.iter().position(|digest| !digest.is_empty() && *digest != digests[0]) {
            None => Ok(()),
            Some(rank) => Err(Failure::input(format!(
                "ranks 0 and {rank} have different copies of {}: give every rank the same file",
                self.path.display()
            ))),
        }
    }

    fn digest(&self, file: File) -> Result<u64> {
        let (mut file, mut hasher) = (BufReader::with_capacity(1 << 20, file), XxHash64::default());
        loop {
            let bytes = file.fill_buf().map_err(|error| unreadable(&self.path, error))?;
            if bytes.is_empty() {
                return Ok(hasher.finish());
            }
            hasher.write(bytes);
            let length = bytes.len();
            file.consume(length);
        }
    }
}

/// Changes when the file is written or replaced, even by a tool that restores its time.
fn stamp(facts: &fs::Metadata) -> u64 {
    let mut hasher = XxHash64::default();
    (facts.len(), facts.modified().ok(), facts.created().ok()).hash(&mut hasher);
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        (facts.dev(), facts.ino(), facts.ctime(), facts.ctime_nsec()).hash(&mut hasher);
    }
    hasher.finish()
}
