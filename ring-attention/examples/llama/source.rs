//! A model's files, in a folder or on the Hugging Face hub.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::hub::{Hub, Snapshot};

pub(crate) struct Source {
    name: String,
    folder: PathBuf,
    /// Fills the folder, if the model is on the hub.
    snapshot: Option<Snapshot>,
}

impl Source {
    pub(crate) fn open(name: &str, show_progress: bool) -> Result<Self> {
        if Path::new(name).is_dir() {
            return Ok(Self { name: name.into(), folder: name.into(), snapshot: None });
        }
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let on_hub = name.split_once('/').is_some_and(|(by, model)| is_word(by) && is_word(model));
        ensure!(
            on_hub && !Path::new(name).exists(),
            "--model {name} is neither a folder nor a name of the form owner/model"
        );
        let snapshot = Hub::from_environment(show_progress)?.snapshot(name);
        let snapshot = snapshot
            .with_context(|| format!("{name} is not a folder, and cannot be had from the hub"))?;
        Ok(Self { name: name.into(), folder: snapshot.folder.clone(), snapshot: Some(snapshot) })
    }

    /// The file, if it is on this machine.
    pub(crate) fn at_hand(&self, file: &str) -> Option<PathBuf> {
        Some(self.folder.join(file)).filter(|path| path.exists())
    }

    /// The file, downloaded if need be, or None if the model has no such file.
    pub(crate) fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        if let (None, Some(snapshot)) = (self.at_hand(file), &self.snapshot) {
            snapshot.download(file).with_context(|| format!("cannot download {file} of {self}"))?;
        }
        Ok(self.at_hand(file))
    }

    pub(crate) fn get(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| format!("{self} has no {file}"))
    }

    pub(crate) fn json(&self, file: &str) -> Result<Value> {
        let path = self.get(file)?;
        let json = serde_json::from_str(&crate::text::read(&path)?);
        json.with_context(|| format!("{} is not JSON", path.display()))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let offline = self.snapshot.as_ref().is_some_and(|snapshot| snapshot.hub.offline);
        write!(
            f,
            "{}{}",
            self.name,
            if offline { " (as cached: HF_HUB_OFFLINE is set)" } else { "" }
        )
    }
}
