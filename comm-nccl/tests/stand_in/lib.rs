//! Stand-ins for the CUDA driver and for NCCL, in one shared library, for tests without a GPU.
//!
//! Device memory lies at addresses that the host cannot touch, streams are threads, and NCCL moves
//! real bytes between processes with no buffering. Like the real one, it notices no dead peer. Any
//! breach of a documented rule ends the process with a message, so that no caller can swallow it. So
//! do two streams that use the same bytes with no event between them.
//!
//! With `STAND_IN=abort-hangs`, `ncclCommAbort` never returns; with `STAND_IN=network-fails`, a
//! communicator's first transfer ends in an asynchronous error, and with `STAND_IN=start-fails` its
//! start does. With `STAND_IN=version-2.28`, NCCL says that it is that release. With
//! `STAND_IN=allocation-N`, device memory runs out at that allocation.
#![cfg(target_os = "linux")]
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc)]
#![allow(clippy::unwrap_used, clippy::print_stderr)]

/// Ends the process unless the rule holds.
macro_rules! rule {
    ($holds:expr, $($text:tt)+) => {
        if !$holds {
            $crate::breach(&format!($($text)+));
        }
    };
}

/// Defines C functions that return 0 unless their bodies return something else.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, unreachable_code)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> i32 {
            // SAFETY: the caller keeps the contract of the C function of this name, so the pointers
            // that the body reads and writes are valid.
            unsafe { $body };
            0
        }
    )*};
}

use std::{
    env,
    str::FromStr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

pub(crate) mod cuda;
pub(crate) mod memory;
pub(crate) mod mesh;
mod nccl;
pub(crate) mod numbers;
pub(crate) mod streams;

/// The simulator includes this library, and has its own constant of this name.
#[allow(dead_code)]
const RUNS_KERNELS: bool = false;

pub(crate) fn breach(text: &str) -> ! {
    eprintln!("stand-in: {text}");
    std::process::abort()
}

pub(crate) fn is_told(fault: &str) -> bool {
    env::var("STAND_IN").is_ok_and(|told| told == fault)
}

/// Counts a call. If `STAND_IN` is `kind-N`, says how far past number N it is.
pub(crate) fn overdue(kind: &str, calls: &AtomicUsize) -> Option<usize> {
    let told = env::var("STAND_IN").ok()?;
    let due = told.strip_prefix(kind)?.strip_prefix('-')?.parse().ok()?;
    calls.fetch_add(1, Relaxed).checked_sub(due)
}

/// The value of an environment variable, if it is set.
pub(crate) fn number<T: FromStr>(variable: &str) -> Option<T> {
    let text = env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| breach(&format!("{variable} is not a number: {text}"))))
}
