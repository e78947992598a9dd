//! `simulate`: any command, on a simulated NVIDIA GPU.

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{self, Command},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    ci::UNOPTIMISED,
    kernel_gate, python,
    shell::{self, cargo},
};

/// With the whole workspace selected, Burn's dependencies keep their features, and are not built again.
const TEST: &str = "test --locked --workspace --exclude simulator --lib --test cuda \
                    --features ring-attention/cuda-kernels,ring-attention/nccl";

/// Tests that CI has time for, and how they are run.
struct ShortRun {
    arch: &'static str,
    completion: &'static str,
    filters: &'static str,
}

const SHORT_RUNS: [ShortRun; 4] = [
    ShortRun { arch: "sm_80", completion: "early", filters: "tests::cuda::short" },
    ShortRun { arch: "sm_80", completion: "late", filters: "tests::cuda::short" },
    ShortRun {
        arch: "sm_80",
        completion: "mixed",
        filters: "cuda --skip tests::cuda:: --skip hopper",
    },
    ShortRun { arch: "sm_90", completion: "mixed", filters: "::quick_" },
];

/// CI's environment has NVRTC already, from PyTorch. Without that, a small one gets it.
const ENVIRONMENTS: [&str; 2] = ["peers-venv", "nvrtc-venv"];

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The kind of card
    #[arg(long, default_value = "sm_90", value_parser = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])]
    arch: String,
    /// The program and its arguments [default: what `ci --gpu` runs on the simulator]
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The libraries that a program needs to find.
pub(crate) struct Simulator {
    /// It has the driver under both of its names.
    folder: PathBuf,
    nvrtc: PathBuf,
}

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let Some((program, arguments)) = flags.command.split_first() else { return check() };
    let mut command = shell::builder(program, "");
    command.args(arguments).current_dir(env::current_dir()?);
    let error = Simulator::build()?.lend(&mut command, &flags.arch)?.exec();
    Err(error).with_context(|| format!("cannot start {}", program.display()))
}

/// Tests the simulator, and then the kernels on it and their machine code.
pub(crate) fn check() -> Result<()> {
    let (python, simulator, logs) =
        (python::environment(None)?, Simulator::build()?, TempDir::new()?);
    let [calibration, kernels] = ["calibration", "kernels"].map(|name| logs.path().join(name));
    let own = |words: &str| {
        let mut command = shell::command(&python, &format!("-B -m {words}"));
        command.current_dir(shell::root().join("xtask/simulator"));
        command
    };
    for lint in ["ruff check", "ruff format --check", "mypy tests"] {
        shell::run(&mut own(lint))?;
    }
    let mut triton = own("pytest --quiet tests/test_calibration.py");
    triton.env("TRITON_CACHE_DIR", shell::target().join("cuda/triton"));
    shell::run(simulator.lend(&mut triton, "sm_90")?.env("SIMULATOR_LOG", &calibration))?;
    shell::run(
        simulator.lend(&mut own("pytest --quiet --ignore tests/test_calibration.py"), "sm_90")?,
    )?;

    for ShortRun { arch, completion, filters } in SHORT_RUNS {
        let mut test = cargo(&format!("{UNOPTIMISED} {TEST} -- --include-ignored {filters}"));
        test.env("SIMULATOR_COMPLETION", completion).env("SIMULATOR_LOG", &kernels);
        shell::run(simulator.lend(&mut test, arch)?)?;
    }
    let (calibrated, used) = (forms(&calibration)?, forms(&kernels)?);
    for family in ["mma.sync", "wgmma.mma_async"] {
        ensure!(used.iter().any(|form| form.starts_with(family)), "no test has run `{family}`");
    }
    let unproven = Vec::from_iter(used.difference(&calibrated));
    ensure!(
        unproven.is_empty(),
        "the kernels use forms that no PTX of Triton's has calibrated: {unproven:#?}"
    );
    println!("All {} forms that the kernels use are calibrated.", used.len());
    kernel_gate::check(&simulator, &format!("{UNOPTIMISED} {TEST}"))
}

/// Those of all the launches in one of the simulator's logs.
fn forms(log: &Path) -> Result<BTreeSet<String>> {
    let mut all = BTreeSet::new();
    for line in fs::read_to_string(log).context("no kernel has run")?.lines() {
        all.extend(serde_json::from_value::<Vec<String>>(
            serde_json::from_str::<Value>(line)?["forms"].take(),
        )?);
    }
    Ok(all)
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
