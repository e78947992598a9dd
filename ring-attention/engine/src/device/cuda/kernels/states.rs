//! Launches of the kernels on running states, which have a block for each row.
#![allow(unsafe_code)]

use std::ops::Range;

use super::{
    super::{Cuda, CudaBuffer, Launch},
    arguments::{Array, Finalize, Forward, Queries, Results},
    pass::address,
    sources::{STATES, source, without_options},
    table::constant,
};
use crate::{
    device::ViewMut,
    error::Result,
    spec::{Precision, STATE_HEADER},
};

/// Launches a kernel whose rows have so many `columns` of values, with a thread for each two.
///
/// # Safety
///
/// The `arguments` must be those of `entry`, and must describe memory that is there for the whole `grid`.
pub(super) unsafe fn launch_on_rows(
    cuda: &Cuda,
    precision: Precision,
    entry: &'static str,
    [blocks, rows, columns]: [usize; 3],
    arguments: &impl Copy,
) -> Result<()> {
    let function = cuda.function(&source(STATES, without_options(precision), &[]), entry)?;
    let threads = columns.div_ceil(2).next_multiple_of(32).clamp(32, 128);
    // SAFETY: the caller's promise.
    unsafe {
        cuda.launch(function, Launch { grid: [blocks, rows, 1], threads, shared: 0 }, arguments)
    }
}

/// # Safety
///
/// `attend` must just have been launched with these `arguments`, which have parts.
pub(super) unsafe fn merge_parts(
    cuda: &Cuda,
    precision: Precision,
    arguments @ Forward { block, parts, .. }: &Forward,
) -> Result<()> {
    let tasks = block.heads as usize * block.tasks as usize;
    let sizes = [tasks, parts.rows as usize, parts.columns as usize];
    // SAFETY: it reads the parts that `attend` wrote, and writes the rows of the same tasks.
    unsafe { launch_on_rows(cuda, precision, "merge_parts", sizes, arguments) }
}

/// Ends the queries of some `heads` of an output of this `shape`, with no further keys.
///
/// # Safety
///
/// Each array of the `results` that their flags call for must have those heads.
pub(super) unsafe fn finalize_heads(
    cuda: &Cuda,
    precision: Precision,
    results: Results,
    shape @ [.., rows, columns]: [usize; 4],
    heads: Range<usize>,
) -> Result<()> {
    let (queries, first_head) = (Queries::in_shape(shape), heads.start as u32);
    let arguments = Finalize { results, queries, first_head, columns: columns as u32 };
    // SAFETY: the caller's promise.
    unsafe {
        launch_on_rows(cuda, precision, "finalize", [heads.len() * rows, 1, columns], &arguments)
    }
}

pub(crate) fn finalize(
    cuda: &Cuda,
    states: &CudaBuffer,
    sinks: Option<&[f32]>,
    out: ViewMut<CudaBuffer>,
    lse: ViewMut<CudaBuffer>,
) -> Result<()> {
    let shape @ [batch, heads, rows, columns] = out.shape();
    let state_shape = [batch, heads, rows, STATE_HEADER + columns];
    states.span(0, state_shape.iter().product::<usize>() * size_of::<f32>())?;
    let sinks = sinks.map(|sinks| constant(cuda, sinks)).transpose()?;
    let results = Results {
        state: Array::packed(states, state_shape, 0),
        out: Array::of(&out),
        lse: Array::of(&lse),
        sinks: address(sinks.as_ref()),
        has_prior: 1,
        is_last: 1,
        ..Results::default()
    };
    let precision = Precision::of("out", out.dtype())?;
    // SAFETY: the outputs have been checked against their memory, and the states just now.
    unsafe { finalize_heads(cuda, precision, results, shape, 0..batch * heads) }
}
