//! A CUDA driver that interprets PTX, so that kernels run without a GPU. See `docs/simulator.md`.
//!
//! It adds kernels to the stand-ins for the driver and NCCL. `ptx` parses a module, `instructions` turns
//! each instruction into closures over a warp's 32 lanes, and `machine` runs them and looks for faults.
#![cfg(target_os = "linux")]
#![allow(non_snake_case, clippy::unwrap_used)]
// A loop over lanes indexes several registers alike, and is simplest to vectorise in that form.
#![allow(clippy::needless_range_loop)]

#[macro_use]
#[path = "../../../comm-nccl/tests/stand_in/lib.rs"]
mod stand_in;

/// Returns an error with this text unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($text:tt)+) => {
        if !$holds {
            return Err(format!($($text)+));
        }
    };
}

mod driver;
mod instructions;
mod machine;
mod ptx;
mod report;

use stand_in::{breach, cuda, is_told, memory, mesh, number, numbers, overdue, streams};

const RUNS_KERNELS: bool = true;

/// The error says what a kernel did wrong, or what is not simulated.
type Result<T> = std::result::Result<T, String>;
