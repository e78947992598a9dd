//! The forward pass: each block gives a running state of its own, which merges into the chunk's.

use std::ops::Range;

use cubecl::prelude::CubeDim;

use super::{
    buffer::{GpuBuffer, strides},
    code::{
        attend::{SLACK, attend},
        rows::{self, CompleteLaunch},
    },
    dtype::float,
    pass::{Launch, Pass},
    queue::Queue,
    tables::{Owner, Table},
    tiling::Tiling,
};
use crate::{
    device::{
        Goal, Kernel, KvBlock, KvGradients, Monitor, Outputs, Params, ViewMut, sweeps::pairs,
    },
    error::Result,
    spec::{Precision, STATE_HEADER},
};

/// A launch with fewer cubes than this, as in decoding, splits each sweep among several cubes.
const CUBES: usize = 512;
/// The fewest keys that a split may have.
const KEYS: usize = 256;

pub(super) struct ForwardKernel<'a> {
    pass: Pass<'a>,
    tiling: Tiling,
    /// The running states of the chunk's queries, once they have seen a block.
    state: Option<GpuBuffer>,
    goal: Goal,
    outputs: Outputs<ViewMut<'a, GpuBuffer>>,
}

/// Turns the running `states` of some `span` of rows into those rows of the outputs.
pub(super) fn finalize_rows(
    states: &GpuBuffer,
    span: Range<usize>,
    sinks: Option<&[f32]>,
    Outputs { out, lse, softmax, unrounded }: &Outputs<ViewMut<GpuBuffer>>,
) -> Result<()> {
    if span.is_empty() {
        return Ok(());
    }
    let (queue, sinks) = (&states.queue, sinks.unwrap_or(&[f32::NEG_INFINITY]));
    let (logits, [_, _, queries, columns]) = (queue.upload(sinks)?, out.shape());
    let complete = || {
        CompleteLaunch::new(
            states.of(4),
            logits.of(4),
            sinks.len(),
            queries,
            span.start,
            columns,
            f32::NEG_INFINITY,
        )
    };
    for target in [Some(out), unrounded.as_ref()].into_iter().flatten() {
        let (count, element) = (span.len() * columns, float(Precision::of("out", target.dtype())?));
        let ((cubes, threads), to) = (queue.spread(count), strides(target.geometry, 1));
        let target = target.memory.of(target.dtype().size());
        rows::output::launch(&queue.client, cubes, threads, complete(), target, to, count, element);
    }
    for (target, whole) in [(Some(lse), false), (softmax.as_ref(), true)] {
        let Some(target) = target else { continue };
        let (count, (cubes, threads)) = (span.len(), queue.spread(span.len()));
        let (to, target) = (strides(target.geometry, 1), target.memory.of(4));
        rows::summary::launch(&queue.client, cubes, threads, complete(), target, to, count, whole);
    }
    Ok(())
}

impl<'a> ForwardKernel<'a> {
    pub(super) fn new(
        queue: &'a Queue,
        params: Params<'a, GpuBuffer>,
        goal: Goal,
        outputs: Outputs<ViewMut<'a, GpuBuffer>>,
    ) -> Result<Self> {
        let pass = Pass::new(queue, params)?;
        let tiling = pass.tiling(pass.head_rows())?;
        Ok(Self { pass, tiling, state: None, goal, outputs })
    }

    fn columns(&self) -> usize {
        STATE_HEADER + self.pass.params.dims.value_dim
    }

    /// The state of queries that have seen no key.
    fn blank(&self) -> Result<GpuBuffer> {
        let (queue, shape) = (self.pass.queue, [self.pass.rows().len(), self.columns()]);
        let (state, count) = (queue.allocate(&shape, 4)?, shape[0] * shape[1]);
        let (cubes, threads) = queue.spread(count);
        rows::blank::launch(&queue.client, cubes, threads, state.of(4), count, shape[1]);
        Ok(state)
    }

    /// A power of two that brings the sum of the weights of so many keys to 1 at most.
    fn damping(&self, keys: usize) -> f32 {
        // No sum of f16 values comes near the end of f32, and weights in f16 have no range to spare.
        if self.pass.params.precision == Precision::F16 {
            return 1.0;
        }
        let largest = if self.tiling.side > 0 { SLACK.exp() as u64 + 1 } else { 1 };
        ((keys as u64 * largest).next_power_of_two() as f32).recip()
    }
}

impl Kernel<GpuBuffer> for ForwardKernel<'_> {
    fn name(&self) -> &'static str {
        self.tiling.name()
    }

    fn begin_chunk(&mut self, kv_heads: Range<usize>) -> Result<()> {
        self.state = None;
        self.pass.begin(kv_heads)
    }

    fn update(
        &mut self,
        block: &KvBlock<GpuBuffer>,
        _: KvGradients<GpuBuffer>,
        monitor: Monitor,
    ) -> Result<()> {
        let (pass @ Pass { queue, params, .. }, tiling) = (&self.pass, &self.tiling);
        let pairs = pairs(&block.heads, tiling.group);
        if pairs == 0 {
            return Ok(());
        }
        let table = Table::new(&block.heads, Owner::Queries, tiling, pass.key_vector(tiling));
        let heads = block.heads.len();
        let splits = (CUBES / (heads * table.tiles)).min(table.sweep / KEYS).max(1);
        let shape = [splits, pass.rows().len(), self.columns()];
        let (parts, words) = (queue.allocate(&shape, 4)?, queue.upload(&table.words)?);
        let launch = Launch { block, tiling, table: &table, words: &words, grad_out: None };
        let (cubes, grid) = pass.grid(&launch, 0..heads, splits);
        let [k, v] = [&block.arrays.k, &block.arrays.v].map(|rows| match params.quantization {
            Some(_) => rows.memory.of(4),
            None => pass.input(rows.memory, tiling),
        });
        let (vector, stored) = match params.quantization {
            Some(_) => (1, queue.word(4)),
            None => (tiling.vector, float(params.precision)),
        };
        attend::launch(
            &queue.client,
            cubes,
            CubeDim::new_1d(tiling.threads() as u32),
            tiling.vector,
            vector,
            pass.input(params.q.memory, tiling),
            k,
            v,
            pass.scoring(),
            grid,
            parts.of(4),
            self.damping(table.sweep),
            if tiling.side > 0 && !params.scores.exact_maxima { SLACK } else { 0.0 },
            *tiling,
            params.quantization,
            pass.types(tiling)?,
            stored,
        );

        self.state = Some(match (self.state.take(), splits) {
            (None, 1) => parts,
            (state, _) => {
                let (merged, count) = (queue.allocate(&shape[1..], 4)?, shape[1] * shape[2]);
                let (cubes, threads) = queue.spread(count);
                // Without a state, the first part takes its place.
                let (skip, own) = (usize::from(state.is_none()), state.as_ref().unwrap_or(&parts));
                let [own, parts, both] = [own, &parts, &merged].map(|buffer| buffer.of(4));
                let (client, columns) = (&queue.client, shape[2]);
                rows::merge::launch(
                    client, cubes, threads, own, parts, both, count, columns, skip, splits,
                );
                merged
            }
        });
        queue.start()?;
        monitor(pairs)
    }

    fn end_chunk(&mut self) -> Result<()> {
        let rows = self.pass.rows();
        if rows.is_empty() {
            return Ok(());
        }
        let states = self.state.take().map_or_else(|| self.blank(), Ok)?;
        match self.goal {
            Goal::State => states.round_into(self.outputs.out.view_mut(), rows),
            _ => finalize_rows(
                &states,
                rows,
                self.pass.params.scores.sinks.as_deref(),
                &self.outputs,
            ),
        }
    }
}
