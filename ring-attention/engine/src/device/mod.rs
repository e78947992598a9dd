//! Where memory lives and kernels run. A device knows nothing of ranks, layouts or kinds of mask.

pub(crate) mod cpu;
#[cfg(feature = "wgpu")]
pub(crate) mod cubecl;
#[cfg(feature = "cubecl")]
pub(crate) mod cubecl_runtime;
#[cfg(feature = "cuda-kernels")]
pub(crate) mod cuda;
mod geometry;
mod interface;
mod kernel;
mod outputs;
mod params;
mod row_gradients;
mod staging;
#[cfg(any(feature = "cuda-kernels", feature = "wgpu"))]
mod sweeps;
mod view;

pub(crate) use geometry::Geometry;
pub(crate) use interface::Combine;
pub use interface::Device;
pub(crate) use kernel::{HeadRows, Kernel, KvBlock, KvGradients, KvRows, Monitor};
pub(crate) use outputs::{Goal, KernelGradients, Outputs, Upstream};
pub(crate) use params::{Alibi, Dense, Params, ScoreTables};
pub(crate) use row_gradients::{RowGradients, RowTerms};
pub(crate) use staging::{Staging, Unstaged};
pub use view::{Strided, View, ViewMut};
