//! The arguments of the kernels. Each struct mirrors the one of its name in `code`, which explains it.
//! An address is a `u64`, and 0 is null.

use super::super::CudaBuffer;
use crate::{
    device::{Geometry, Strided},
    spec::{Dimensions, Precision, Quantization},
};

/// The numbers that the kernels have for dtypes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dtype {
    F32 = 1,
    F16 = 2,
    BF16 = 3,
    Int8 = 4,
    Fp8 = 5,
}

impl From<Quantization> for Dtype {
    fn from(format: Quantization) -> Self {
        match format {
            Quantization::Int8 => Self::Int8,
            Quantization::Fp8 => Self::Fp8,
        }
    }
}

impl From<Precision> for Dtype {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::F16 => Self::F16,
            Precision::BF16 => Self::BF16,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Array {
    pub(crate) start: u64,
    pub(crate) strides: [u64; 3],
}

impl Array {
    pub(crate) fn new(memory: &CudaBuffer, geometry: Geometry) -> Self {
        let bytes = |elements: usize| (elements as u64).wrapping_mul(geometry.dtype.size() as u64);
        let start = memory.address().wrapping_add(bytes(geometry.offset));
        Self { start, strides: geometry.strides.map(bytes) }
    }

    pub(crate) fn of(view: &Strided<impl std::borrow::Borrow<CudaBuffer>>) -> Self {
        Self::new(view.memory.borrow(), view.geometry)
    }

    /// Rows of f32 with no gaps, of which `memory` has those from `first_head` on.
    pub(crate) fn packed(memory: &CudaBuffer, shape: [usize; 4], first_head: usize) -> Self {
        let [_, heads, rows, columns] = shape.map(|axis| axis as u64);
        let strides = [heads * rows, rows, 1].map(|rows| rows * columns * size_of::<f32>() as u64);
        Self { start: memory.address().wrapping_sub(first_head as u64 * strides[1]), strides }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Queries {
    pub(crate) heads: u32,
    pub(crate) rows: u32,
}

impl Queries {
    pub(crate) fn of(dims: &Dimensions) -> Self {
        Self::in_shape(dims.per_query(0))
    }

    pub(crate) fn in_shape([_, heads, rows, _]: [usize; 4]) -> Self {
        Self { heads: heads as u32, rows: rows as u32 }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub(crate) table: u64,
    pub(crate) k: u64,
    pub(crate) v: u64,
    pub(crate) k_stride: u64,
    pub(crate) v_stride: u64,
    pub(crate) queries: Queries,
    pub(crate) first_kv_head: u32,
    pub(crate) first_head: u32,
    pub(crate) heads: u32,
    pub(crate) tasks: u32,
    pub(crate) band: u32,
    pub(crate) padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Dense {
    pub(crate) array: Array,
    pub(crate) rows: u64,
    pub(crate) step: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scoring {
    pub(crate) bias: Dense,
    pub(crate) visible: Dense,
    pub(crate) slopes: Array,
    pub(crate) places: Array,
    pub(crate) queries: u64,
    pub(crate) seed: u64,
    pub(crate) first_head: u32,
    pub(crate) threshold: u32,
    pub(crate) boost: f32,
    pub(crate) scale: f32,
    pub(crate) softcap: f32,
    pub(crate) inverse_softcap: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Results {
    pub(crate) state: Array,
    pub(crate) out: Array,
    pub(crate) lse: Array,
    pub(crate) softmax: Array,
    pub(crate) unrounded: Array,
    pub(crate) sinks: u64,
    pub(crate) has_prior: u32,
    pub(crate) is_last: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Parts {
    pub(super) states: u64,
    pub(super) span: u32,
    pub(super) splits: u32,
    pub(super) key_warps: u32,
    pub(super) rows: u32,
    pub(super) columns: u32,
    pub(super) group: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Forward {
    pub(super) block: Block,
    pub(super) q: Array,
    pub(super) scoring: Scoring,
    pub(super) results: Results,
    pub(super) parts: Parts,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Finalize {
    pub(super) results: Results,
    pub(super) queries: Queries,
    pub(super) first_head: u32,
    pub(super) columns: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Prepared {
    pub(crate) q: u64,
    pub(crate) grad_out: u64,
    pub(crate) maxima: u64,
    pub(crate) factors: u64,
    pub(crate) deltas: u64,
    pub(crate) facts: u64,
    pub(crate) grad_q: u64,
    pub(crate) rows: u32,
    pub(crate) group: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Prepare {
    pub(super) prepared: Prepared,
    pub(super) scoring: Scoring,
    pub(super) q: Array,
    pub(super) grad_out: Array,
    pub(super) out: Array,
    pub(super) softmax: Array,
    pub(super) grad_lse: Array,
    pub(super) terms: Array,
    pub(super) queries: Queries,
    pub(super) first_kv_head: u32,
    pub(super) padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct RoundQueries {
    pub(super) prepared: Prepared,
    pub(super) grad_q: Array,
    pub(super) queries: Queries,
    pub(super) first_kv_head: u32,
    pub(super) scale: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backward {
    pub(crate) block: Block,
    pub(crate) scoring: Scoring,
    pub(crate) prepared: Prepared,
    pub(crate) grad_k: u64,
    pub(crate) grad_v: u64,
    pub(crate) grad_bias: Dense,
    pub(crate) counters: u64,
    pub(crate) query_tiles: u32,
    pub(crate) key_tiles: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Segments {
    pub(super) series: u64,
    pub(super) source: u64,
    pub(super) target: u64,
    pub(super) count: u64,
    pub(super) words: u64,
    pub(super) word: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Convert {
    pub(super) source: Array,
    pub(super) target: Array,
    pub(super) shape: Queries,
    pub(super) count: u64,
    pub(super) first_head: u32,
    pub(super) columns: u32,
    pub(super) storage: u32,
    pub(super) row_bytes: u32,
}
