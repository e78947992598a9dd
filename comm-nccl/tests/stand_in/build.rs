//! Compiles the stand-ins, for the tests of any crate in the workspace.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{self, Command},
    sync::OnceLock,
};

/// The library, under the name of the driver, which cudarc finds if it is loaded already.
pub(crate) fn stand_in() -> &'static Path {
    static LIBRARY: OnceLock<PathBuf> = OnceLock::new();
    LIBRARY.get_or_init(|| {
        // The processes that a test starts use the library of their parent.
        if let Some(built) = env::var_os("STAND_IN_LIBRARY") {
            return built.into();
        }
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in");
        let draft = folder.join(process::id().to_string());
        fs::create_dir_all(&draft).unwrap();
        let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.args(
            "--edition 2024 --crate-type cdylib -O -Clink-arg=-Wl,-soname,libcuda.so".split(' '),
        );
        rustc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../comm-nccl/tests/stand_in/lib.rs"));
        assert!(rustc.arg("-o").arg(draft.join("built")).status().unwrap().success());
        fs::rename(draft.join("built"), folder.join("libcuda.so")).unwrap();
        fs::remove_dir_all(draft).unwrap();
        folder.join("libcuda.so")
    })
}
