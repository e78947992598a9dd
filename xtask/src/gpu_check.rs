//! A bundle that checks and times the CUDA kernels on a machine with a GPU, PyTorch and no Rust.

use std::fs;

use anyhow::{Result, ensure};

use crate::{
    ci::NVIDIA,
    python,
    shell::{self, cargo},
};

/// Unpacked, so that it can be sent either way.
const MAX_BYTES: u64 = 60 << 20;

pub(crate) fn run() -> Result<()> {
    // Together, so that the engine is compiled once.
    let both = "-p ring-attention -p ring-attention-python";
    shell::run(&mut cargo(&format!("build --locked --release {both} --features {NVIDIA}")))?;
    let (target, package) = (shell::target(), python::folder());
    let folder = target.join("gpu-check");
    fs::remove_dir_all(&folder).ok();
    let copy = || shell::command("cp", "-r");
    shell::run(copy().arg("xtask/gpu-check").arg(&folder))?;
    let sources = ["ring_attention", "tests/simulated.py"].map(|name| package.join(name));
    shell::run(copy().args(sources).arg(&folder))?;
    for (built, name) in
        [("ring-attention", "ring-attention"), ("lib_native.so", "ring_attention/_native.abi3.so")]
    {
        let built = target.join("release").join(built);
        shell::run(shell::command("strip", "-o").arg(folder.join(name)).arg(built))?;
    }

    let size = shell::output(shell::command("du", "--summarize --bytes").arg(&folder))?;
    let bytes: u64 = size.split_whitespace().next().unwrap_or_default().parse()?;
    ensure!(bytes < MAX_BYTES, "the bundle has {bytes} bytes, and may have {MAX_BYTES}");
    let pack = "--exclude __pycache__ -czf gpu-check.tar.gz gpu-check";
    shell::run(shell::command("tar", pack).current_dir(&target))?;
    println!(
        "Unpack target/gpu-check.tar.gz ({} MiB unpacked) on a Linux machine with an NVIDIA GPU and \
         PyTorch, and start gpu-check/run.",
        bytes.div_ceil(1 << 20)
    );
    Ok(())
}
