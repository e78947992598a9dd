//! The functions of `cuda.h` that the device calls.
//!
//! They are loaded here, not by cudarc, which panics on a missing function, reads results as an enum to
//! which newer drivers add values, and may take the toolkit's stub, `libcuda.so`, for the driver.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    ptr,
    sync::OnceLock,
};

use crate::error::{Error, Result};

/// A context, a stream, an event, a pool, a module or a function. All are opaque pointers.
pub(super) type Handle = usize;

pub(super) const NOT_READY: c_int = 600;
const OUT_OF_MEMORY: c_int = 2;
/// CUDA 12.0, which brought tensor maps.
const OLDEST: c_int = 12_000;

/// Declares a struct of a library's functions, each of which returns a status.
macro_rules! functions {
    ($table:ident { $($field:ident = $name:ident($($argument:ty),*);)* }) => {
        pub(super) struct $table {
            $(pub(super) $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl $table {
            /// The error is the name of a function that is missing.
            fn find(library: &'static libloading::Library) -> Result<Self, &'static str> {
                // SAFETY: the types are those of the library's header, and it is never unloaded.
                unsafe {
                    Ok(Self {
                        $($field: *library.get(stringify!($name)).or(Err(stringify!($name)))?,)*
                    })
                }
            }
        }
    };
}
pub(super) use functions;

functions!(Driver {
    init = cuInit(c_uint);
    get_version = cuDriverGetVersion(*mut c_int);
    get_error_string = cuGetErrorString(c_int, *mut *const c_char);
    count_devices = cuDeviceGetCount(*mut c_int);
    get_device = cuDeviceGet(*mut c_int, c_int);
    get_name = cuDeviceGetName(*mut c_char, c_int, c_int);
    get_attribute = cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    get_total_memory = cuDeviceTotalMem_v2(*mut usize, c_int);
    retain_context = cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    get_context = cuCtxGetCurrent(*mut Handle);
    set_context = cuCtxSetCurrent(Handle);
    get_priorities = cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
    create_stream = cuStreamCreateWithPriority(*mut Handle, c_uint, c_int);
    wait_for_event = cuStreamWaitEvent(Handle, Handle, c_uint);
    create_event = cuEventCreate(*mut Handle, c_uint);
    record_event = cuEventRecord(Handle, Handle);
    query_event = cuEventQuery(Handle);
    destroy_event = cuEventDestroy_v2(Handle);
    create_pool = cuMemPoolCreate(*mut Handle, *const c_void);
    set_pool_attribute = cuMemPoolSetAttribute(Handle, c_int, *mut c_void);
    allocate = cuMemAllocFromPoolAsync(*mut u64, usize, Handle, Handle);
    free = cuMemFreeAsync(u64, Handle);
    allocate_pinned = cuMemHostAlloc(*mut *mut u8, usize, c_uint);
    fill = cuMemsetD8Async(u64, u8, usize, Handle);
    copy_up = cuMemcpyHtoDAsync_v2(u64, *const u8, usize, Handle);
    copy_down = cuMemcpyDtoHAsync_v2(*mut u8, u64, usize, Handle);
    copy = cuMemcpyDtoDAsync_v2(u64, u64, usize, Handle);
    load_module = cuModuleLoadData(*mut Handle, *const u8);
    get_function = cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    set_function_attribute = cuFuncSetAttribute(Handle, c_int, c_int);
    launch = cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *const *const c_void,
        *const *const c_void
    );
    encode_tensor_map = cuTensorMapEncodeTiled(
        *mut c_void, c_int, u32, u64, *const u64, *const u64, *const u32, *const u32, c_int, c_int,
        c_int, c_int
    );
});

impl Driver {
    /// The driver, started. The error says what is missing and what to do.
    pub(super) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(|reason| Error::Unsupported(reason.clone()))
    }

    fn load() -> Result<Self, String> {
        // SAFETY: loading runs the library's initialisers, which is what the user asks for.
        let library = unsafe { libloading::Library::new("libcuda.so.1") }.or(Err(
            "the CUDA driver (libcuda.so.1) does not load: install NVIDIA's driver, or give the \
             container its GPUs",
        ))?;
        let library = Box::leak(Box::new(library));
        let too_old =
            |why| format!("the CUDA driver is too old ({why}): install release 525 or later");
        let driver = Self::find(library).map_err(|name| too_old(format!("it has no {name}")))?;
        if driver.version() < OLDEST {
            return Err(too_old(format!("it is for CUDA {}", driver.version() / 1000)));
        }
        // SAFETY: it takes no memory.
        match unsafe { (driver.init)(0) } {
            0 => Ok(driver),
            status => Err(format!(
                "the CUDA driver sees no GPU ({}): check nvidia-smi and CUDA_VISIBLE_DEVICES",
                driver.explain(status)
            )),
        }
    }

    /// The newest CUDA that it supports: 1000 times the major number and 10 times the minor.
    pub(super) fn version(&self) -> c_int {
        let mut version = 0;
        // SAFETY: it writes one integer, and needs no start.
        unsafe { (self.get_version)(&mut version) };
        version
    }

    /// Turns the `status` of an attempt to do `what` into a result.
    pub(super) fn check(&self, what: &str, status: c_int) -> Result<()> {
        match status {
            0 => Ok(()),
            OUT_OF_MEMORY => Err(Error::Exhausted(format!("the GPU has no memory left to {what}"))),
            _ => Err(Error::Device(format!("CUDA could not {what}: {}", self.explain(status)))),
        }
    }

    fn explain(&self, status: c_int) -> String {
        let mut text = ptr::null();
        // SAFETY: it gives a static text, or null.
        let text = unsafe {
            (self.get_error_string)(status, &mut text);
            if text.is_null() { c"unknown" } else { CStr::from_ptr(text) }
        };
        format!("{}, error {status}", text.to_string_lossy())
    }
}
