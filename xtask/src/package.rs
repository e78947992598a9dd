//! What a user does with a release, done outside the checkout. Nothing is published.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    python,
    shell::{self, cargo},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CRATES: [&str; 6] =
    ["comm-core", "comm-nccl", "comm-shm", "comm-tcp", "ring-attention-engine", "ring-attention"];

/// The workspace's debug profile. Packages have none, and with the same one all the builds here share
/// their dependencies.
const PROFILE: &str = r#"
[profile.dev]
debug = "line-tables-only"
package."*".debug = false
package.gemm-f16.opt-level = 2
"#;

pub(crate) fn run() -> Result<()> {
    let outside = Outside(TempDir::new()?);
    fs::write(outside.path("profile.toml"), PROFILE)?;
    let mut package = outside.cargo("package --locked --workspace --allow-dirty");
    shell::run(package.current_dir(shell::root()))?;

    // The patch stands in for crates.io.
    let mut patch = String::from("[patch.crates-io]\n");
    for name in CRATES {
        patch += &format!("{name}.path = {}\n", json!(outside.unpack(name)?));
    }
    let from_packages = outside.path("patch.toml");
    fs::write(&from_packages, patch)?;
    let mut install = outside.cargo("install --debug --root from-packages --path");
    install.arg(outside.package("ring-attention")).arg("--config").arg(&from_packages);
    shell::run(&mut install)?;
    outside.try_program("from-packages")?;
    for name in CRATES {
        let mut run = outside.new_crate(name, |dependencies| dependencies.into())?;
        shell::run(run.arg("--config").arg(&from_packages))?;
    }

    let url = outside.snapshot()?;
    let mut install = outside.cargo("install --debug --locked --root from-git ring-attention");
    shell::run(install.arg("--git").arg(&url))?;
    outside.try_program("from-git")?;
    let by_git = format!("ring-attention = {{ git = {} }} #", json!(url));
    let edit = |dependencies: &str| dependencies.replace("ring-attention =", &by_git);
    shell::run(&mut outside.new_crate("ring-attention", edit)?)?;

    let python = python::environment(None)?;
    let mut sdist = shell::command(&python, "-m maturin sdist --out");
    shell::run(sdist.arg(outside.0.path()).current_dir(python::folder()))?;
    let sdist = outside.path(&format!("ring_attention-{VERSION}.tar.gz"));
    outside.try_python_package(&python, sdist.as_os_str())?;
    let by_git = format!("git+{url}#subdirectory=ring-attention/python");
    outside.try_python_package(&python, by_git.as_ref())
}

/// A folder outside the checkout.
struct Outside(TempDir);

impl Outside {
    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn package(&self, name: &str) -> PathBuf {
        self.path(&format!("{name}-{VERSION}"))
    }

    fn cargo(&self, words: &str) -> Command {
        let mut cargo = cargo("--config");
        cargo.arg(self.path("profile.toml")).args(words.split_whitespace());
        cargo.current_dir(self.0.path()).env("CARGO_TARGET_DIR", builds());
        cargo
    }

    fn unpack(&self, name: &str) -> Result<PathBuf> {
        let archive = builds().join(format!("package/{name}-{VERSION}.crate"));
        // With new times, so that nothing built from an earlier package counts as fresh.
        shell::run(shell::command("tar", "-xzmf").arg(archive).current_dir(self.0.path()))?;
        for file in ["README.md", "LICENSE-APACHE", "LICENSE-MIT"] {
            ensure!(self.package(name).join(file).is_file(), "the package {name} has no {file}");
        }
        Ok(self.package(name))
    }

    /// The URL of a new repository that has the working tree as its one commit.
    fn snapshot(&self) -> Result<String> {
        let repository = self.path("repository.git");
        shell::run(shell::command("git", "init --quiet --bare -b main").arg(&repository))?;
        for words in ["add --all", "commit --quiet --no-gpg-sign --no-verify -m Snapshot"] {
            let identity = "-c user.name=xtask -c user.email=xtask@localhost";
            let mut git = shell::command("git", &format!("{identity} --work-tree . {words}"));
            shell::run(git.env("GIT_DIR", &repository).env_remove("GIT_INDEX_FILE"))?;
        }
        Ok(format!("file://{}", repository.display()))
    }

    fn try_program(&self, root: &str) -> Result<()> {
        let program = self.path(root).join("bin/ring-attention");
        let version = shell::output(&mut shell::command(&program, "--version"))?;
        ensure!(version.trim() == format!("ring-attention {VERSION}"), "it says {version}");
        let mut run = shell::command(&program, "run --causal --ranks 2 --backend tcp --check");
        run.arg("samples/smollm2-256.safetensors").arg("--output").arg(self.path("out"));
        shell::run(run.current_dir(self.package("ring-attention")))
    }

    /// Installs it from `source` in a folder of its own, and runs the last program in its README.
    fn try_python_package(&self, python: &Path, source: &OsStr) -> Result<()> {
        let site = TempDir::new()?;
        let mut install =
            shell::command(python, "-m pip install --quiet --no-deps --no-cache-dir --target");
        install.arg(site.path()).arg(source).current_dir(self.0.path());
        shell::run(
            install.env("CARGO_TARGET_DIR", builds()).env("MATURIN_PEP517_ARGS", "--profile dev"),
        )?;

        let readme = fs::read_to_string(python::folder().join("README.md"))?;
        let block =
            readme.rsplit_once("```python\n").and_then(|(_, rest)| rest.split("```").next());
        let program = block.context("the Python package's README has no python block")?;
        shell::run(shell::command(python, "-c").arg(program).current_dir(site.path()))
    }

    /// Makes a crate of the dependencies and the program in a package's README, and returns the
    /// command that runs it.
    fn new_crate(&self, name: &str, edit: impl Fn(&str) -> String) -> Result<Command> {
        let readme = fs::read_to_string(self.package(name).join("README.md"))?;
        let block = |language: &str| {
            let start = readme.split_once(&format!("```{language}\n"));
            let block = start.and_then(|(_, rest)| rest.split("```").next());
            block.with_context(|| format!("the README of {name} has no {language} block"))
        };
        let folder = self.path(&format!("uses-{name}"));
        fs::create_dir_all(folder.join("src"))?;
        let head = format!("[package]\nname = \"uses-{name}\"\nedition = \"2024\"\n\n");
        fs::write(folder.join("Cargo.toml"), head + &edit(block("toml")?))?;
        fs::write(folder.join("src/main.rs"), block("rust")?)?;
        // The versions that are built already.
        fs::copy(shell::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
        let mut run = self.cargo("run");
        run.current_dir(folder);
        Ok(run)
    }
}

fn builds() -> PathBuf {
    shell::target().join("package-check")
}
