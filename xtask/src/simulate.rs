//! `simulate`: the feature `cuda`, built and tested without a GPU.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use crate::{
    ci::UNOPTIMISED,
    shell::{self, cargo},
};

const TEST: &str = "test --locked -p ring-attention -p ring-attention-engine \
                    --features ring-attention/cuda,ring-attention/nccl --lib --test gpu -- gpu \
                    --include-ignored --test-threads 1";

pub(crate) fn run() -> Result<()> {
    let tools = shell::conda_with("cuda/tools", "libllvm23=23.1 cuda-nvcc-tools cuda-nvvm-impl")?;
    let tools = tools.canonicalize()?;
    let folder = tools.parent().context("no folder")?;
    let [driver, kernels] = ["driver", "kernels"].map(|name| folder.join(name));
    fs::remove_dir_all(&kernels).ok();
    [&driver, &kernels].into_iter().try_for_each(fs::create_dir_all)?;

    shell::run(&mut cargo("build --locked --release -p xtask --example simulator"))?;
    let library = driver.join("libcuda.so");
    fs::copy(shell::target().join("release/examples/libsimulator.so"), &library)?;

    // With `DOCS_RS`, CubeCL's build fetches and links no LLVM, so this one takes its place.
    let glue = folder.join("llvm.o");
    let compile = "-c -fPIC -Wall -Werror xtask/simulator/llvm.c -o";
    shell::run(shell::command("cc", compile).arg(&glue))?;
    let archive = folder.join("libglue.a");
    shell::run(shell::command("ar", "rcs").arg(&archive).arg(&glue))?;
    let (archive, llvm) = (archive.display(), tools.join("lib").display().to_string());
    let flags =
        [archive.to_string(), format!("{llvm}/libLLVM.so.23.1"), format!("-Wl,-rpath,{llvm}")];

    let mut test = cargo(&format!("{UNOPTIMISED} {TEST}"));
    test.env("DOCS_RS", "1").env("CARGO_TARGET_DIR", folder);
    test.env(
        "CARGO_ENCODED_RUSTFLAGS",
        flags.map(|flag| format!("-Clink-arg={flag}")).join("\x1f"),
    );
    test.env("CUDA_PATH", &tools).env("LD_LIBRARY_PATH", &driver).env("SIMULATOR_PTX", &kernels);
    test.env("COMM_NCCL_LIBRARY", library);
    shell::run(&mut test)?;
    assemble(&tools.join("bin/ptxas"), &kernels)
}

/// Has NVIDIA's assembler take every kernel that ran.
fn assemble(ptxas: &Path, kernels: &Path) -> Result<()> {
    let paths =
        fs::read_dir(kernels)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    ensure!(!paths.is_empty(), "no kernel ran");
    for path in &paths {
        let mut command = shell::command(ptxas, "--gpu-name sm_90a --warn-on-spills -o /dev/null");
        shell::output(command.arg(path))?;
    }
    println!("ptxas accepts all {} kernels in {}.", paths.len(), kernels.display());
    Ok(())
}
