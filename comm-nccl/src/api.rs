//! The functions of `nccl.h` that this crate calls.
//!
//! They are loaded here, not by cudarc, which never tries `libnccl.so.2`, panics on a missing
//! function, and reads results as an enum to which newer releases of NCCL add values.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_uint},
    fmt, ptr,
};

use cudarc::{
    driver::sys::{CUdeviceptr, CUstream},
    nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId},
};
use libloading::Library;

pub(crate) const SUCCESS: c_int = 0;
pub(crate) const IN_PROGRESS: c_int = 7;
/// 2.18, which brought `ncclCommSplit`.
const OLDEST: c_int = 21_800;

/// A release of NCCL, as `ncclGetVersion` gives it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct Version(pub(crate) c_int);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0 / 10_000, self.0 / 100 % 100, self.0 % 100)
    }
}

/// `ncclConfig_t` as of the oldest version. Later ones give their newer fields defaults.
#[repr(C)]
pub(crate) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cluster_and_cta_counts: [c_int; 3],
    net_name: *const c_char,
    split_share: c_int,
}

impl Config {
    pub(crate) fn without_blocking() -> Self {
        const UNDEFINED: c_int = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: OLDEST as c_uint,
            blocking: 0,
            cluster_and_cta_counts: [UNDEFINED; 3],
            net_name: ptr::null(),
            split_share: UNDEFINED,
        }
    }
}

macro_rules! functions {
    ($($field:ident = $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[derive(Clone, Copy)]
        pub(crate) struct Api {
            $(pub(crate) $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            fn find(library: &'static Library) -> Result<Self, String> {
                let missing = |name| format!("it has no {name}: NCCL 2.18 or later is needed");
                // SAFETY: the types are those of `nccl.h`, and the library is never unloaded.
                unsafe {
                    Ok(Self {$(
                        $field: *library.get(stringify!($name)).map_err(|_| missing(stringify!($name)))?,
                    )*})
                }
            }
        }
    };
}

// A device address is a pointer in `nccl.h`, and an integer of the same size and register here.
functions! {
    get_version = ncclGetVersion(*mut c_int) -> c_int;
    get_unique_id = ncclGetUniqueId(*mut ncclUniqueId) -> c_int;
    get_error_string = ncclGetErrorString(c_int) -> *const c_char;
    get_last_error = ncclGetLastError(ncclComm_t) -> *const c_char;
    get_async_error = ncclCommGetAsyncError(ncclComm_t, *mut c_int) -> c_int;
    init = ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut Config) -> c_int;
    split = ncclCommSplit(ncclComm_t, c_int, c_int, *mut ncclComm_t, *mut Config) -> c_int;
    finalize = ncclCommFinalize(ncclComm_t) -> c_int;
    destroy = ncclCommDestroy(ncclComm_t) -> c_int;
    abort = ncclCommAbort(ncclComm_t) -> c_int;
    group_start = ncclGroupStart() -> c_int;
    group_end = ncclGroupEnd() -> c_int;
    send = ncclSend(CUdeviceptr, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
    recv = ncclRecv(CUdeviceptr, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
    broadcast = ncclBroadcast(CUdeviceptr, CUdeviceptr, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
    all_gather = ncclAllGather(CUdeviceptr, CUdeviceptr, usize, ncclDataType_t, ncclComm_t, CUstream) -> c_int;
    reduce = ncclReduce(CUdeviceptr, CUdeviceptr, usize, ncclDataType_t, ncclRedOp_t, c_int, ncclComm_t, CUstream) -> c_int;
    all_reduce = ncclAllReduce(CUdeviceptr, CUdeviceptr, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_int;
    reduce_scatter = ncclReduceScatter(CUdeviceptr, CUdeviceptr, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_int;
}

impl Api {
    /// Loads the library at `path`, or else the system's. Also returns its version.
    pub(crate) fn load(path: Option<&OsStr>) -> Result<(Self, Version), String> {
        // SAFETY: loading runs the library's initialisers, which is what the user asks for.
        let open = |name: &OsStr| unsafe { Library::new(name) };
        let library = match path {
            Some(path) => open(path),
            None => open("libnccl.so.2".as_ref())
                .or_else(|error| open("libnccl.so".as_ref()).or(Err(error))),
        };
        let library = library.map_err(|error| {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            format!(
                "NCCL does not load ({cause}): install it, as with `pip install nvidia-nccl-cu13`, and \
                 put the folder of libnccl.so.2 in LD_LIBRARY_PATH, or its path in COMM_NCCL_LIBRARY"
            )
        })?;
        let api = Self::find(Box::leak(Box::new(library)))
            .map_err(|why| format!("NCCL is unusable: {why}"))?;
        let mut code = 0;
        // SAFETY: it writes one integer.
        api.check(unsafe { (api.get_version)(&mut code) })?;
        Ok((api, Version(code)))
    }

    pub(crate) fn unique_id(&self) -> Result<ncclUniqueId, String> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: it writes one id.
        self.check(unsafe { (self.get_unique_id)(&mut id) }).map(|()| id)
    }

    /// Turns a failed result into NCCL's text for it. A call that is still in progress is no error.
    pub(crate) fn check(&self, result: c_int) -> Result<(), String> {
        if matches!(result, SUCCESS | IN_PROGRESS) {
            return Ok(());
        }
        // SAFETY: both give a static text or null, and the second ignores its argument.
        let [kind, detail] = unsafe {
            let texts = [(self.get_error_string)(result), (self.get_last_error)(ptr::null_mut())];
            texts.map(|text| {
                if text.is_null() { c"" } else { CStr::from_ptr(text) }.to_string_lossy()
            })
        };
        Err(format!("NCCL failed with {kind}: {}", detail.trim()))
    }
}
