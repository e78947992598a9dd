//! The Python package: building its wheel, and checking what that installs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::{shell, simulate::Simulator};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The version of PyTorch to test with, such as the oldest that is supported [default: the newest]
    #[arg(long, value_name = "VERSION")]
    torch: Option<String>,
}

#[derive(Clone, Copy)]
pub(crate) enum Profile {
    /// Quicker to build, and with the engine's assertions.
    Dev,
    Release,
}

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let python = environment(flags.torch.as_deref())?;
    install(&python, Profile::Dev)?;
    check(&python)
}

pub(crate) fn folder() -> PathBuf {
    shell::root().join("ring-attention/python")
}

/// A Python with all that the package's checks need.
pub(crate) fn environment(torch: Option<&str>) -> Result<PathBuf> {
    let others = "numpy transformers accelerate maturin mypy pytest pytest-timeout ruff";
    match torch {
        Some(version) => shell::python_with(
            &format!("torch-{version}-venv"),
            &format!("torch=={version} {others}"),
        ),
        None => shell::python_with("peers-venv", &format!("torch {others}")),
    }
}

/// Builds the wheel, and installs it for `python`.
pub(crate) fn install(python: &Path, profile: Profile) -> Result<()> {
    let profile = match profile {
        Profile::Dev => "dev",
        Profile::Release => "release",
    };
    shell::run(&mut shell::command(python, "-m pip install --quiet maturin"))?;
    let wheels = TempDir::new()?;
    let mut build =
        shell::builder(python, &format!("-m maturin build --locked --profile {profile} --out"));
    // Cargo locks a target folder for a whole build, and this one has no crate in common with the others.
    build.env("CARGO_TARGET_DIR", shell::target().join("wheel"));
    shell::run(build.arg(wheels.path()).current_dir(folder()))?;
    let wheel = fs::read_dir(wheels.path())?.next().context("maturin made no wheel")??;
    let mut install = shell::command(python, "-m pip install --quiet --no-deps --force-reinstall");
    shell::run(install.arg(wheel.path()))
}

/// Lints all the Python files, and tests the package that is installed.
pub(crate) fn check(python: &Path) -> Result<()> {
    let command = |folder: PathBuf, words: &str| {
        // With -P, the sources in the working directory do not hide what is installed.
        let mut command = shell::command(python, &format!("-P -m {words}"));
        // Each of the tests' processes would otherwise compile PyTorch's sources again.
        command.current_dir(folder).env_remove("PYTHONDONTWRITEBYTECODE");
        command
    };
    let run = |folder: PathBuf, words: &str| shell::run(&mut command(folder, words));
    for check in ["ruff check", "ruff format --check"] {
        run(shell::root(), &format!("{check} xtask/peers xtask/gpu-check ring-attention/python"))?;
    }
    run(folder(), "mypy ring_attention examples")?;
    // The peers' own packages are not installed here.
    for scripts in ["xtask/peers", "xtask/gpu-check"] {
        run(
            shell::root(),
            &format!("mypy --strict --ignore-missing-imports --no-site-packages {scripts}"),
        )?;
    }
    run(folder().join("tests"), "pytest --quiet --durations 5 --ignore test_cuda.py")?;
    if cfg!(target_os = "linux") {
        let mut on_gpus = command(folder().join("tests"), "pytest --quiet test_cuda.py");
        shell::run(Simulator::build()?.lend(&mut on_gpus, "sm_90")?)?;
    }
    Ok(())
}
