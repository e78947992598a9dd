//! `ci --gpu`: the GPU kernels, on a software Vulkan driver.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};

use crate::{
    ci::UNOPTIMISED,
    shell::{self, cargo},
};

const TEST: &str =
    "test --locked -p ring-attention --features wgpu --lib --test gpu -- gpu --test-threads 1";

pub(crate) fn run() -> Result<()> {
    // With this variable, the build scripts behind `cuda` fetch and link nothing.
    let lint = "clippy --locked -p ring-attention --all-targets --all-features -- -D warnings";
    shell::run(cargo(lint).env("DOCS_RS", "1"))?;

    let prefix = lavapipe()?;
    let driver = format!("share/vulkan/icd.d/lvp_icd.{}.json", env::consts::ARCH);
    let mut test = cargo(&format!("{UNOPTIMISED} {TEST}"));
    test.env("VK_ICD_FILENAMES", prefix.join(driver)).env("LD_LIBRARY_PATH", prefix.join("lib"));
    shell::run(&mut test)
}

/// Where it is installed, with a loader. Debian 12's own crashes on these kernels.
fn lavapipe() -> Result<PathBuf> {
    let prefix = shell::target().join("lavapipe");
    if !prefix.join("lib/libvulkan.so.1").exists() {
        let words =
            "create --yes --quiet --channel conda-forge mesa-lavapipe>=26.2 libvulkan-loader";
        shell::run(shell::command("micromamba", words).arg("--prefix").arg(&prefix))
            .context("--gpu needs micromamba, to install lavapipe")?;
    }
    Ok(prefix)
}
