//! `ci --gpu`: the GPU kernels, on software drivers: as SPIR-V on Vulkan, and as WGSL on OpenGL.

use std::env;

use anyhow::Result;

use crate::{
    ci::UNOPTIMISED,
    shell::{self, cargo},
};

const TEST: &str =
    "test --locked -p ring-attention --features wgpu --lib --test gpu -- --test-threads 1";

/// Between them, these launch every kernel with every option.
const AS_WGSL: &str = "gpu::each_kernel gpu::ties gpu::a_decode_step";

pub(crate) fn run() -> Result<()> {
    // With this variable, the build scripts behind `cuda` fetch and link nothing.
    let lint = "clippy --locked -p ring-attention --all-targets --all-features -- -D warnings";
    shell::run(cargo(lint).env("DOCS_RS", "1"))?;

    // Debian 12's own lavapipe crashes on these kernels.
    let prefix = shell::conda_with("lavapipe", "mesa-lavapipe>=26.2 libvulkan-loader")?;
    let driver = format!("share/vulkan/icd.d/lvp_icd.{}.json", env::consts::ARCH);
    let mut test = cargo(&format!("{UNOPTIMISED} {TEST} gpu"));
    test.env("VK_ICD_FILENAMES", prefix.join(driver)).env("LD_LIBRARY_PATH", prefix.join("lib"));
    shell::run(&mut test)?;

    // With no Vulkan driver, wgpu falls to Mesa's OpenGL.
    shell::run(
        cargo(&format!("{UNOPTIMISED} {TEST} {AS_WGSL}")).env("VK_ICD_FILENAMES", "/dev/null"),
    )
}
