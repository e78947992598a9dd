//! The Llama example beside `transformers`.

mod results;
mod side;
mod speed;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use results::Job;
use side::Sides;
use tempfile::TempDir;

use super::Flags;
use crate::shell;

pub(super) const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The results on a real model. It fails if they differ.
pub(super) fn results(flags: &Flags) -> Result<()> {
    let (sides, scratch) = prepare(&flags.python()?)?;
    let job = Job { tokens: 4096, trained: 256, rate: 5e-5, tolerance: 1e-3 };
    results::compare(&sides, &mut sides.theirs()?, MODEL.as_ref(), &job, scratch.path())
}

/// The time and memory on a real model.
pub(super) fn speed(flags: &Flags) -> Result<()> {
    let (sides, _scratch) = prepare(&flags.python()?)?;
    speed::compare(&sides, flags.rounds)
}

/// The results on a tiny random model of each kind that the example supports. It downloads no model.
pub(super) fn kinds(flags: &Flags) -> Result<()> {
    let python = flags.python()?;
    let (sides, scratch) = prepare(&python)?;
    let models = scratch.path().join("models");
    let mut make = shell::command(python, "xtask/peers/tiny_llamas.py");
    shell::run(make.arg(&sides.text).arg(&models))?;
    let job = Job { tokens: 150, trained: 50, rate: 1e-3, tolerance: 1e-4 };
    let mut peer = sides.theirs()?;
    for model in sorted(&models)? {
        results::compare(&sides, &mut peer, &model, &job, TempDir::new()?.path())?;
    }
    Ok(())
}

fn prepare(python: &Path) -> Result<(Sides, TempDir)> {
    let scratch = TempDir::new()?;
    Ok((Sides::new(python, long_text(&scratch)?), scratch))
}

/// Joins the project's manual into one file.
pub(super) fn long_text(scratch: &TempDir) -> Result<PathBuf> {
    let pages = sorted(&shell::root().join("docs"))?.into_iter().filter(|path| path.is_file());
    let text = scratch.path().join("text");
    fs::write(&text, pages.map(fs::read_to_string).collect::<Result<String, _>>()?)?;
    Ok(text)
}

fn sorted(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
