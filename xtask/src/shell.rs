//! Running other programs from the workspace's root.

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};

pub(crate) fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

pub(crate) fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// `program` with the space-separated `words`.
pub(crate) fn command(program: impl AsRef<OsStr>, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace()).current_dir(root());
    command
}

pub(crate) fn cargo(words: &str) -> Command {
    builder(env::var_os("CARGO").unwrap_or("cargo".into()), words)
}

/// A [`command`] that builds crates.
pub(crate) fn builder(program: impl AsRef<OsStr>, words: &str) -> Command {
    let mut cargo = command(program, words);
    // These describe xtask. Build scripts that watch them would run again, and rebuild their crates.
    let own = |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(own) {
        cargo.env_remove(name);
    }
    cargo
}

pub(crate) fn run(command: &mut Command) -> Result<()> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let line = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
    eprintln!("$ {line}");
    let start = Instant::now();
    let status = command.status().with_context(|| format!("cannot start `{line}`"))?;
    ensure!(status.success(), "`{line}` ended with {status}");
    eprintln!("{:.0} s for: {line}", start.elapsed().as_secs_f32());
    Ok(())
}

/// Runs both at once. It waits for both, even if one fails.
pub(crate) fn together(
    first: impl FnOnce() -> Result<()>,
    second: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    thread::scope(|scope| {
        let second = scope.spawn(second);
        // The second may take minutes more.
        let first = first().inspect_err(|error| eprintln!("Failed: {error}"));
        first.and(second.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// From now on, the programs that this thread starts get only the time that others leave. On a system
/// other than Linux, that holds for all threads.
pub(crate) fn give_way() -> Result<()> {
    Ok(rustix::process::nice(19).map(drop)?)
}

pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// Where these packages of conda-forge are, in a folder of this name under the target folder.
pub(crate) fn conda_with(name: &str, packages: &str) -> Result<PathBuf> {
    let prefix = target().join(name);
    let done = prefix.join("installed");
    if !std::fs::read_to_string(&done).is_ok_and(|installed| installed == packages) {
        let words = format!("create --yes --quiet --channel conda-forge {packages} --prefix");
        run(command("micromamba", &words).arg(&prefix))
            .with_context(|| format!("micromamba is needed, to install {packages}"))?;
        std::fs::write(done, packages)?;
    }
    Ok(prefix)
}

/// A Python that has these packages, in a virtual environment of this name under the target folder.
pub(crate) fn python_with(name: &str, packages: &str) -> Result<PathBuf> {
    let folder = target().join(name);
    let python = folder.join("bin/python");
    if !python.exists() {
        run(command("python3", "-m venv").arg(&folder))?;
    }
    run(&mut command(&python, &format!("-m pip install --quiet --no-compile {packages}")))?;
    Ok(python)
}
