//! The devices that cannot run the kernels.

use crate::error::{Error, Result};

/// The arrays that the backward kernel takes.
const BINDINGS: u32 = 10;

/// Lavapipe names only the LLVM that it was built with. That of Debian 12, with LLVM 15, ends the
/// process on any of CubeCL's SPIR-V. The same Mesa runs the kernels well through OpenGL.
const OLDEST_LAVAPIPE_LLVM: u32 = 16;

/// What a device says of itself.
pub(super) struct Driver<'a> {
    pub(super) name: &'a str,
    /// CubeCL's name for its runtime and compiler.
    pub(super) runtime: &'a str,
    pub(super) bindings: u32,
}

impl Driver<'_> {
    pub(super) fn check(&self) -> Result<()> {
        let Self { name, runtime, bindings } = *self;
        let llvm = name.strip_prefix("llvmpipe (LLVM ").and_then(|rest| rest.split('.').next());
        let llvm = llvm.and_then(|major| major.parse::<u32>().ok());
        let reason = if runtime.contains("spirv") && llvm.is_some_and(|v| v < OLDEST_LAVAPIPE_LLVM)
        {
            "this version of lavapipe crashes on them: install a newer Mesa".into()
        } else if bindings < BINDINGS {
            format!("they take {BINDINGS} arrays at once, and it allows {bindings}")
        } else {
            return Ok(());
        };
        Err(Error::Unsupported(format!("{name} cannot run the kernels: {reason}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_driver_that_cannot_run_the_kernels_is_refused_by_name() {
        let (old, new) = ("llvmpipe (LLVM 15.0.6, 256 bits)", "llvmpipe (LLVM 23.1.0, 256 bits)");
        for (name, runtime, bindings, usable) in [
            (old, "wgpu<spirv>", 31, false),
            (old, "wgpu<wgsl>", 15, true),
            (new, "wgpu<spirv>", 31, true),
            ("Mali-G52", "wgpu<wgsl>", 7, false),
        ] {
            match (Driver { name, runtime, bindings }).check() {
                Ok(()) => assert!(usable, "{name} on {runtime}"),
                Err(error) => assert!(!usable && error.to_string().starts_with(name), "{error}"),
            }
        }
    }
}
