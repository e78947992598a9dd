//! `ci`: every check, in an order that keeps two cores busy.

use std::env;

use anyhow::Result;

use crate::{
    fuzz, gpu_ci, python,
    shell::{self, cargo},
    simulate, structure,
};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// Also install PyTorch, build and test the Python package, and lint all Python files
    #[arg(long)]
    python: bool,
    /// Also fuzz briefly, and test under torchrun (which it installs), Open MPI and MPICH, across
    /// network namespaces (which needs root), and with messages over 4 GiB
    #[arg(long)]
    cluster: bool,
    /// Also test the GPU kernels on lavapipe (which it installs with micromamba) and on the CUDA
    /// simulator (for which it installs PyTorch), and lint the features `wgpu` and `cuda`
    #[arg(long)]
    gpu: bool,
}

/// The features for NVIDIA GPUs that need nothing of CubeCL.
pub(crate) const NVIDIA: &str =
    "ring-attention/cuda-kernels,ring-attention/nccl,ring-attention-python/cuda";

/// Each is linted. The whole workspace, with every feature but those of CubeCL, comes on top.
const FEATURE_SETS: [&str; 11] = [
    "-p comm-core --no-default-features",
    "-p comm-core --no-default-features --features collectives",
    "-p comm-core --no-default-features --features burn",
    "-p comm-nccl",
    "-p comm-shm",
    "-p comm-tcp",
    "-p core-only",
    "-p outside-backend",
    "-p ring-attention-engine --no-default-features",
    "-p ring-attention-engine --no-default-features --features cuda-kernels",
    "-p ring-attention --no-default-features",
];

/// The program is linted and tested with each of these features alone, and with none.
const BACKENDS: [&str; 4] = ["", "shm", "tcp", "nccl"];

/// For tests that spend no time in the CPU kernel, which is most of the time of an optimised build.
pub(crate) const UNOPTIMISED: &str =
    "--config profile.dev.package.ring-attention-engine.opt-level=0";

pub(crate) fn run(flags: &Flags) -> Result<()> {
    shell::run(&mut cargo("fmt --all --check"))?;
    // Tests wait much of the time, and so does the end of each build. The preparations fill those gaps.
    let prepare = || {
        shell::give_way()?;
        if flags.python {
            python::install(&python::environment(None)?, python::Profile::Dev)?;
        }
        if flags.cluster {
            python::environment(None)?;
            fuzz::build()?;
        }
        if flags.gpu { gpu_ci::prepare() } else { Ok(()) }
    };
    shell::together(|| lint().and_then(|()| test()), prepare)?;

    let vulkan_and_python = || {
        if flags.gpu {
            gpu_ci::test_on_vulkan()?;
        }
        if flags.python { python::check(&python::environment(None)?) } else { Ok(()) }
    };
    shell::together(vulkan_and_python, || {
        if flags.gpu {
            gpu_ci::test_on_opengl()?;
            simulate::check()?;
        }
        if flags.cluster { test_as_a_cluster() } else { Ok(()) }
    })
}

fn lint() -> Result<()> {
    structure::check()?;
    shell::run(&mut cargo(&format!(
        "clippy --locked --workspace --all-targets --features {NVIDIA},fuzz/libfuzzer -- -D warnings"
    )))?;
    for set in FEATURE_SETS {
        shell::run(&mut cargo(&format!("clippy --locked {set} -- -D warnings")))?;
    }
    for backend in BACKENDS {
        let set = only(backend);
        shell::run(&mut cargo(&format!(
            "clippy --locked {set} --bins --test backends -- -D warnings"
        )))?;
    }
    // With the examples, Burn has the features that it was checked with above.
    let mut doc =
        cargo(&format!("doc --locked --workspace --lib --examples --features {NVIDIA} --no-deps"));
    shell::run(doc.env("RUSTDOCFLAGS", "-D warnings"))?;
    Ok(())
}

fn test() -> Result<()> {
    shell::run(&mut cargo("test --locked --workspace"))?;
    shell::run(&mut cargo("test --locked -p comm-core --no-default-features --lib --test wire"))?;
    for backend in BACKENDS {
        let tests = match backend {
            "nccl" => "--workspace --features ring-attention/nccl --test program nccl".into(),
            _ => only(backend) + " --test backends",
        };
        shell::run(&mut cargo(&format!("{UNOPTIMISED} test --locked {tests}")))?;
    }
    Ok(())
}

/// With the whole workspace selected, Burn's dependencies keep their features, and are not built again.
fn only(backend: &str) -> String {
    let more =
        if backend.is_empty() { String::new() } else { format!(",ring-attention/{backend}") };
    format!("--workspace --no-default-features --features ring-attention/cli{more}")
}

fn test_as_a_cluster() -> Result<()> {
    let python = python::environment(None)?;
    let path = env::var_os("PATH").unwrap_or_default();
    let path = python.parent().map(Into::into).into_iter().chain(env::split_paths(&path));
    // PyTorch brings NVIDIA's build of NCCL with it.
    let find = "import nvidia.nccl as n; print(list(n.__path__)[0] + '/lib/libnccl.so.2', end='')";
    let nccl = shell::output(shell::command(&python, "-c").arg(find))?;
    let mut ignored = cargo("test --locked --workspace --tests -- --ignored --test-threads 1");
    shell::run(ignored.env("PATH", env::join_paths(path)?).env("REAL_NCCL", nccl))?;
    shell::run(&mut shell::command(
        "mpicc",
        "-fsyntax-only -Wall -Werror xtask/peers/mpi_bench.c",
    ))?;
    fuzz::run(&fuzz::Flags { seconds: 15 })
}
