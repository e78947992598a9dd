//! `simulate`: any command, on a simulated NVIDIA GPU.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{self, Command},
};

use anyhow::{Context, Result};

use crate::shell::{self, cargo};

/// CI's environment has NVRTC already, from PyTorch. Without that, a small one gets it.
const ENVIRONMENTS: [&str; 2] = ["peers-venv", "nvrtc-venv"];

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The kind of card
    #[arg(long, default_value = "sm_90", value_parser = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])]
    arch: String,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The libraries that a program needs to find.
pub(crate) struct Simulator {
    /// It has the driver under both of its names.
    folder: PathBuf,
    nvrtc: PathBuf,
}

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let mut command = shell::builder(&flags.command[0], "");
    command.args(&flags.command[1..]).current_dir(env::current_dir()?);
    let error = Simulator::build()?.lend(&mut command, &flags.arch)?.exec();
    Err(error).with_context(|| format!("cannot start {}", flags.command[0].display()))
}

impl Simulator {
    pub(crate) fn build() -> Result<Self> {
        // With the vector instructions of this machine, it is several times as fast.
        shell::run(&mut cargo("rustc --quiet --locked -p simulator -- -C target-cpu=native"))?;
        let folder = shell::target().join("cuda/driver");
        fs::create_dir_all(&folder)?;
        for name in ["libcuda.so", "libcuda.so.1"] {
            // A program that runs meanwhile must never find the name missing.
            let draft = folder.join(process::id().to_string());
            symlink("../../debug/libsimulator.so", &draft)?;
            fs::rename(draft, folder.join(name))?;
        }
        if find_nvrtc().is_none() {
            shell::python_with(ENVIRONMENTS[1], "nvidia-cuda-nvrtc~=13.0")?;
        }
        Ok(Self {
            folder: folder.canonicalize()?,
            nvrtc: find_nvrtc().context("pip installed no NVRTC")?,
        })
    }

    pub(crate) fn lend<'a>(&self, command: &'a mut Command, arch: &str) -> Result<&'a mut Command> {
        let inherited = env::var_os("LD_LIBRARY_PATH");
        // NVRTC loads a second library from its own folder.
        let own =
            [Some(&*self.folder), self.nvrtc.parent()].into_iter().flatten().map(Path::to_owned);
        command.env(
            "LD_LIBRARY_PATH",
            env::join_paths(own.chain(inherited.iter().flat_map(env::split_paths)))?,
        );
        command
            .env("SIMULATOR_ARCH", arch)
            .env("COMM_NCCL_LIBRARY", self.folder.join("libcuda.so"));
        let cache = self.folder.with_file_name("kernels");
        let defaults: [(_, &OsStr); 2] = [
            ("RING_ATTENTION_NVRTC", self.nvrtc.as_ref()),
            ("RING_ATTENTION_KERNEL_CACHE", cache.as_ref()),
        ];
        Ok(command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none())))
    }
}

fn find_nvrtc() -> Option<PathBuf> {
    let pythons =
        ENVIRONMENTS.iter().flat_map(|name| fs::read_dir(shell::target().join(name).join("lib")));
    let mut places = pythons
        .flatten()
        .flatten()
        .map(|python| python.path().join("site-packages/nvidia/cu13/lib/libnvrtc.so.13"));
    places.find_map(|place| place.canonicalize().ok())
}
