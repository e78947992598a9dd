//! What the builder collects, and loading the libraries that it names.

use std::{env, ffi::OsString, time::Duration};

use cudarc::driver::CudaContext;

use crate::api::{Api, Version};

/// The NCCL library and the GPUs that this process sees.
pub(crate) struct Installation {
    pub(crate) api: Api,
    pub(crate) version: Version,
    pub(crate) gpus: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) device: Option<usize>,
    pub(crate) library: Option<OsString>,
    pub(crate) timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        let library = env::var_os("COMM_NCCL_LIBRARY").filter(|path| !path.is_empty());
        Self { device: None, library, timeout: Duration::from_secs(300) }
    }
}

impl Settings {
    /// The error names all that is missing, not only the first thing.
    pub(crate) fn load(&self) -> Result<Installation, String> {
        // It overrides our configuration, and a call that blocks cannot be aborted.
        if env::var_os("NCCL_COMM_BLOCKING").is_some_and(|value| value == "1") {
            return Err("with NCCL_COMM_BLOCKING=1 a lost rank would hang the GPU: unset it".into());
        }
        match (gpus(), Api::load(self.library.as_deref())) {
            (Ok(gpus), Ok((api, version))) => Ok(Installation { api, version, gpus }),
            (gpus, api) => {
                Err(gpus.err().into_iter().chain(api.err()).collect::<Vec<_>>().join("; "))
            }
        }
    }
}

#[allow(unsafe_code)]
fn gpus() -> Result<usize, String> {
    // SAFETY: it only tries to load the driver. Without this look, cudarc would panic.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err(
            "the CUDA driver (libcuda.so.1) does not load: install NVIDIA's driver, or give \
                    the container its GPUs"
                .into(),
        );
    }
    match CudaContext::device_count() {
        Ok(count @ 1..) => Ok(count as usize),
        Ok(_) => Err("the CUDA driver sees no GPU: check CUDA_VISIBLE_DEVICES".into()),
        Err(error) => Err(format!("the CUDA driver sees no GPU ({error}): check nvidia-smi")),
    }
}
