//! The handler that has a process's ranks leave their jobs when it exits normally.
#![allow(unsafe_code)]

use std::ffi::c_int;

use super::registry::close_all;

/// Has the C library call [`close_all`] when the process exits with the status 0. If it has no room
/// for another handler, the exit looks like a death, as it would have without this.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(super) fn call_on_success() {
    use std::{ffi::c_void, ptr};

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        if status == 0 {
            close_all();
        }
    }
    // SAFETY: the declaration matches `on_exit` in glibc, and the handler never uses the null
    // argument.
    unsafe { on_exit(handler, ptr::null_mut()) };
}

/// Other C libraries do not tell a handler the status, so there every exit counts as a success.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(super) fn call_on_success() {
    unsafe extern "C" {
        fn atexit(handler: extern "C" fn()) -> c_int;
    }
    extern "C" fn handler() {
        close_all();
    }
    // Windows may end a process's other threads before its handlers run, and leaving needs them.
    if cfg!(unix) {
        // SAFETY: the declaration matches `atexit` in the C standard.
        unsafe { atexit(handler) };
    }
}
