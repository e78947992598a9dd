//! Tests of what this crate adds to the engine: Burn's tensors, its graph, and the layers on top.

mod api;
mod backward;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod graphs;
mod models;
mod options;
mod support;
