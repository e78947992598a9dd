//! A head chunk's queries, as `code/prepared.cuh` lays them out for the backward kernels.
#![allow(unsafe_code)]

use super::{
    super::{CudaBuffer, Function, Launch},
    arguments::{Array, Prepare, Prepared, Queries, RoundQueries},
    pass::{Pass, address},
    shapes::BackwardShape,
    sources::{PREPARE, source, without_options},
};
use crate::{
    device::{Upstream, View, ViewMut},
    error::Result,
    spec::{Kv, Precision},
};

const THREADS: usize = 128;
/// The bytes of `Facts` in `code/scores.cuh`.
const FACTS: usize = 32;

pub(super) struct PreparedChunk {
    pub(super) arguments: Prepared,
    /// The padded rows of all its heads, and their padded columns.
    rows: usize,
    columns: Kv<usize>,
    _buffers: Vec<CudaBuffer>,
}

/// The threads that share a row in `prepare`.
fn row_threads(precision: Precision) -> usize {
    if precision == Precision::F32 { 1 } else { 8 }
}

impl PreparedChunk {
    /// `terms` is absent unless the host needs them.
    pub(super) fn new(
        pass @ Pass { cuda, params, .. }: &Pass,
        upstream: &Upstream<View<CudaBuffer>>,
        columns: Kv<usize>,
        wants_q: bool,
        terms: Array,
    ) -> Result<Self> {
        let head_rows = pass.head_rows().next_multiple_of(BackwardShape::MAX_QUERIES);
        let (rows, element) = (pass.kv_heads.len() * head_rows, params.precision.element().size());
        let packed = columns.try_map(|columns| cuda.scratch(&[rows, columns], element))?;
        let statistics = cuda.scratch(&[3, rows], 4)?;
        let facts = params.use_positions().then(|| cuda.scratch(&[rows], FACTS)).transpose()?;
        let grad_q = wants_q.then(|| cuda.zeros(&[rows, columns.k], 4)).transpose()?;
        let [maxima, factors, deltas] =
            [0, 1, 2].map(|n| statistics.address() + (4 * n * rows) as u64);
        let prepared = Prepared {
            q: packed.k.address(),
            grad_out: packed.v.address(),
            maxima,
            factors,
            deltas,
            facts: address(facts.as_ref()),
            grad_q: address(grad_q.as_ref()),
            rows: head_rows as u32,
            group: pass.group() as u32,
        };
        let _buffers = packed.into_iter().chain([statistics]).chain(facts).chain(grad_q).collect();
        let chunk = Self { arguments: prepared, rows, columns, _buffers };

        let arguments = Prepare {
            prepared,
            scoring: pass.scoring,
            q: Array::of(&params.q),
            grad_out: Array::of(&upstream.grad_out),
            out: Array::of(&upstream.out),
            softmax: Array::of(&upstream.softmax),
            grad_lse: Array::of(&upstream.grad_lse),
            terms,
            queries: Queries::of(&params.dims),
            first_kv_head: pass.kv_heads.start as u32,
            padding: 0,
        };
        let launch = covering(rows * row_threads(params.precision));
        // SAFETY: the views have been checked against their memory, and the rest was allocated above.
        unsafe { cuda.launch(chunk.function(pass, "prepare")?, launch, &arguments)? };
        Ok(chunk)
    }

    fn function(&self, Pass { cuda, params, .. }: &Pass, entry: &'static str) -> Result<Function> {
        let macros = [
            ("HEAD_DIM", params.dims.head_dim),
            ("VALUE_DIM", params.dims.value_dim),
            ("HEAD_COLUMNS", self.columns.k),
            ("VALUE_COLUMNS", self.columns.v),
            ("ROW_THREADS", row_threads(params.precision)),
            ("FACTS_BYTES", FACTS),
            ("ARGUMENT_BYTES", size_of::<Prepare>()),
        ];
        cuda.function(&source(PREPARE, without_options(params.precision), &macros), entry)
    }

    /// Writes the chunk's part of the gradient of q, which must have been wanted.
    pub(super) fn round_into(&self, pass: &Pass, grad_q: &ViewMut<CudaBuffer>) -> Result<()> {
        let arguments = RoundQueries {
            prepared: self.arguments,
            grad_q: Array::of(grad_q),
            queries: Queries::of(&pass.params.dims),
            first_kv_head: pass.kv_heads.start as u32,
            scale: pass.params.scores.scale,
        };
        let (function, launch) =
            (self.function(pass, "round_queries")?, covering(self.rows / 16 * 32));
        // SAFETY: the gradient has been checked against its memory, and has the shape of q.
        unsafe { pass.cuda.launch(function, launch, &arguments) }
    }
}

/// Exactly so many `threads`, which the padding of the rows makes whole blocks.
fn covering(threads: usize) -> Launch {
    Launch { grid: [threads / THREADS, 1, 1], threads: THREADS, shared: 0 }
}
