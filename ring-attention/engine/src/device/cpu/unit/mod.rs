//! Matrix units: instructions that multiply pairs of bf16 values and add the products in f32.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
mod dot;
mod tiles;
mod traits;
#[cfg(test)]
mod twin;

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub(crate) use amx::Amx;
pub(super) use dot::Dot;
pub(super) use tiles::Tiles;
pub(super) use traits::{LANES, MatrixUnit, PairRows, SPARE_ROWS, WIDTH};
#[cfg(test)]
pub(super) use twin::Twin;
