//! `ci --gpu`: the GPU kernels, on software drivers: as SPIR-V on Vulkan, and as WGSL on OpenGL.

use std::{env, path::PathBuf, process::Command};

use anyhow::Result;

use crate::{
    ci::UNOPTIMISED,
    shell::{self, cargo},
};

/// Both crates together, so that CubeCL is built once.
const TEST: &str = "test --locked -p ring-attention -p ring-attention-engine \
                    --features ring-attention/wgpu --lib --test gpu";

/// Between them, these launch every kernel with every option.
const AS_WGSL: &str = "gpu::each_kernel gpu::ties gpu::a_decode_step";

/// Hardly a crate is the same with a GPU feature as without. In a folder of their own, the two builds
/// do not wait for each other's lock.
fn gpu_cargo(words: &str) -> Command {
    let mut cargo = cargo(words);
    cargo.env("CARGO_TARGET_DIR", shell::target().join("gpu"));
    cargo
}

/// Debian 12's own lavapipe crashes on these kernels.
fn lavapipe() -> Result<PathBuf> {
    shell::conda_with("lavapipe", "mesa-lavapipe>=26.2 libvulkan-loader")
}

/// Lints, and builds and installs all that the tests need.
pub(crate) fn prepare() -> Result<()> {
    lavapipe()?;
    // With this variable, the build scripts behind `cuda` fetch and link nothing.
    let lint = "clippy --locked -p ring-attention -p ring-attention-engine --all-targets \
                --all-features -- -D warnings";
    shell::run(gpu_cargo(lint).env("DOCS_RS", "1"))?;
    shell::run(&mut gpu_cargo(&format!("{UNOPTIMISED} {TEST} --no-run")))
}

fn test(filters: &str) -> Command {
    gpu_cargo(&format!("{UNOPTIMISED} {TEST} -- --test-threads 1 {filters}"))
}

pub(crate) fn test_on_vulkan() -> Result<()> {
    let prefix = lavapipe()?;
    let driver = prefix.join(format!("share/vulkan/icd.d/lvp_icd.{}.json", env::consts::ARCH));
    shell::run(
        test("gpu cubecl")
            .env("VK_ICD_FILENAMES", driver)
            .env("LD_LIBRARY_PATH", prefix.join("lib")),
    )
}

/// With no Vulkan driver, wgpu falls to Mesa's OpenGL.
pub(crate) fn test_on_opengl() -> Result<()> {
    shell::run(test(AS_WGSL).env("VK_ICD_FILENAMES", "/dev/null"))
}
