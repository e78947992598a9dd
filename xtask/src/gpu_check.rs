//! A bundle that checks the kernels and the NCCL backend on a machine that has a GPU and no Rust.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{self, cargo};

const BINARIES: [&str; 6] =
    ["conformance", "typed", "ring_attention_engine", "ring_attention", "gpu", "ring-attention"];

pub(crate) fn run() -> Result<()> {
    let folder = shell::target().join("gpu-check");
    fs::create_dir_all(&folder)?;
    let mut copied = 0;
    for build in [
        "test --no-run -p comm-nccl --test conformance --test typed",
        // The last test needs the program, which is therefore built too.
        "test --no-run -p ring-attention -p ring-attention-engine --features ring-attention/nccl,ring-attention/wgpu --lib --test gpu",
    ] {
        let words = format!("{build} --locked --release --message-format json-render-diagnostics");
        for line in shell::output(&mut cargo(&words))?.lines() {
            let artifact: Value = serde_json::from_str(line)?;
            if let Some(path) = artifact["executable"].as_str() {
                let name = artifact["target"]["name"].as_str().context("no name")?;
                shell::run(shell::command("strip", "-o").arg(folder.join(name)).arg(path))?;
                copied += usize::from(BINARIES.contains(&name));
            }
        }
    }
    ensure!(copied == BINARIES.len(), "cargo did not build all of {BINARIES:?}");
    fs::copy(shell::root().join("xtask/gpu-check.sh"), folder.join("run"))?;
    let peer = "gpu_attention.py";
    fs::copy(shell::root().join("xtask/peers").join(peer), folder.join(peer))?;
    shell::run(
        shell::command("tar", "-czf gpu-check.tar.gz gpu-check").current_dir(shell::target()),
    )?;
    println!(
        "Unpack target/gpu-check.tar.gz on a Linux machine with a GPU, and start gpu-check/run."
    );
    Ok(())
}
