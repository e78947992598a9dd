//! The forward pass: each block gives partial results, which merge into the running state.

use std::ops::Range;

use cubecl::prelude::CubeDim;

use super::{
    Gpu, GpuBuffer,
    code::{
        attend::{SLACK, attend},
        rows::{self, CompleteLaunch},
    },
    float,
    pass::Pass,
    tables::{Owner, Table, pairs},
    tiling::Tiling,
};
use crate::{
    device::{Goal, Kernel, Monitor, Outputs, Params},
    error::Result,
    spec::{Dimensions, Precision, RowType, STATE_HEADER},
};

/// With fewer cubes than this, as in decoding, several share a sweep, down to so many keys each.
const CUBES: usize = 512;
const KEYS: usize = 256;

pub(crate) struct ForwardKernel<'a> {
    pass: Pass<'a>,
    tiling: Tiling,
    /// The kv_heads's partial results, once it has any.
    state: Option<GpuBuffer>,
    goal: Goal,
    outputs: Outputs<GpuBuffer>,
}

fn allocate(gpu: &Gpu, goal: Goal, dims: &Dimensions, of: Precision) -> Result<Outputs<GpuBuffer>> {
    goal.outputs(of, dims.value_dim).try_map(|RowType { precision, columns }| {
        gpu.allocate(&[dims.batch, dims.heads, dims.queries, columns], precision.element().size())
    })
}

/// Turns the partial results for some `span` of rows into those rows of the outputs.
fn finalize_rows(
    state: &GpuBuffer,
    (dims, span): (&Dimensions, Range<usize>),
    sinks: Option<&[f32]>,
    (outputs, precision): (&Outputs<GpuBuffer>, Precision),
) -> Result<()> {
    let (gpu, sinks) = (&state.gpu, sinks.unwrap_or(&[f32::NEG_INFINITY]));
    let logits = gpu.upload(sinks)?;
    let complete = || {
        CompleteLaunch::new(
            state.of(4),
            logits.of(4),
            sinks.len(),
            dims.queries,
            span.start,
            dims.value_dim,
            f32::NEG_INFINITY,
        )
    };
    let Outputs { out, lse, softmax, unrounded } = outputs;
    for (target, of) in [(Some(out), precision), (unrounded.as_ref(), Precision::F32)] {
        let Some(target) = target else { continue };
        let (count, target) = (span.len() * dims.value_dim, target.of(of.element().size()));
        let (cubes, threads) = gpu.spread(count);
        rows::output::launch(&gpu.client, cubes, threads, complete(), target, count, float(of));
    }
    for (target, whole) in [(Some(lse), false), (softmax.as_ref(), true)] {
        let Some(target) = target else { continue };
        let (count, (cubes, threads)) = (span.len(), gpu.spread(span.len()));
        rows::summary::launch(&gpu.client, cubes, threads, complete(), target.of(4), count, whole);
    }
    Ok(())
}

/// The output and the log-sum-exp, from partial results over all the keys and a sink for each head.
pub(crate) fn finalize(
    state: &GpuBuffer,
    dims: &Dimensions,
    precision: Precision,
    sinks: Option<&[f32]>,
) -> Result<Outputs<GpuBuffer>> {
    let outputs = allocate(&state.gpu, Goal::Inference, dims, precision)?;
    let span = 0..dims.batch * dims.heads * dims.queries;
    finalize_rows(state, (dims, span), sinks, (&outputs, precision))?;
    Ok(outputs)
}

impl<'a> ForwardKernel<'a> {
    pub(crate) fn new(gpu: &'a Gpu, params: Params<'a, GpuBuffer>, goal: Goal) -> Result<Self> {
        let outputs = allocate(gpu, goal, &params.dims, params.precision)?;
        let pass = Pass::new(gpu, params)?;
        let tiling = pass.tiling(pass.unit_rows())?;
        Ok(Self { pass, tiling, state: None, goal, outputs })
    }

    /// With the name of the kernel.
    pub(crate) fn into_outputs(self) -> (Outputs<GpuBuffer>, &'static str) {
        (self.outputs, self.tiling.name())
    }

    fn columns(&self) -> usize {
        STATE_HEADER + self.pass.params.dims.value_dim
    }

    /// The state of queries that have seen no key.
    fn blank(&self) -> Result<GpuBuffer> {
        let (gpu, shape) = (self.pass.gpu, [self.pass.rows().len(), self.columns()]);
        let (state, count) = (gpu.allocate(&shape, 4)?, shape[0] * shape[1]);
        let (cubes, threads) = gpu.spread(count);
        rows::blank::launch(&gpu.client, cubes, threads, state.of(4), count, shape[1]);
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

impl Kernel for ForwardKernel<'_> {
    type Storage = GpuBuffer;

    fn needs(&self) -> Needs {
        Needs { positions: self.pass.params.options.use_positions(), sums: [false; 2] }
    }

    fn begin(&mut self, units: Range<usize>) -> Result<()> {
        self.state = None;
        self.pass.begin(units)
    }

    fn update(
        &mut self,
        block: &Block<GpuBuffer>,
        _: Sums<GpuBuffer>,
        monitor: Monitor,
    ) -> Result<()> {
        let (pass @ Pass { gpu, params, .. }, tiling) = (&self.pass, &self.tiling);
        let pairs = pairs(&block.units, tiling.group);
        if pairs == 0 {
            return Ok(());
        }
        let table = Table::new(&block.units, Owner::Queries, tiling.rows, tiling.group);
        let units = block.units.len();
        let splits = (CUBES / (units * table.tiles)).min(table.sweep / KEYS).max(1);
        let shape = [splits, pass.rows().len(), self.columns()];
        let (parts, words) = (gpu.allocate(&shape, 4)?, gpu.upload(&table.words)?);
        let (cubes, grid) = pass.grid((block, 0..units), (&table, &words), splits);
        attend::launch(
            &gpu.client,
            cubes,
            CubeDim::new_1d(tiling.threads() as u32),
            tiling.vector,
            pass.input(params.q, tiling),
            pass.input(block.keys, tiling),
            pass.input(block.values, tiling),
            pass.scoring(),
            grid,
            parts.of(4),
            self.damping(table.sweep),
            *tiling,
            pass.types(tiling),
        );

        self.state = Some(match (self.state.take(), splits) {
            (None, 1) => parts,
            (state, _) => {
                let (merged, count) = (gpu.allocate(&shape[1..], 4)?, shape[1] * shape[2]);
                let (cubes, threads) = gpu.spread(count);
                // Without a state, the first part takes its place.
                let (skip, own) = (usize::from(state.is_none()), state.as_ref().unwrap_or(&parts));
                let [own, parts, both] = [own, &parts, &merged].map(|buffer| buffer.of(4));
                let (client, columns) = (&gpu.client, shape[2]);
                rows::merge::launch(
                    client, cubes, threads, own, parts, both, count, columns, skip, splits,
                );
                merged
            }
        });
        gpu.start()?;
        monitor(pairs)
    }

    fn finish(&mut self, _: Sums<GpuBuffer>) -> Result<()> {
        let (rows, columns) = (self.pass.rows(), self.columns());
        if rows.is_empty() {
            return Ok(());
        }
        let state = self.state.take().map_or_else(|| self.blank(), Ok)?;
        if self.goal == Goal::Partial {
            let place = (rows.start * columns, rows.len() * columns);
            self.outputs.out.narrow(place, &state, Precision::F32);
            return Ok(());
        }
        let Params { dims, precision, options, .. } = self.pass.params;
        finalize_rows(&state, (&dims, rows), options.sinks.as_deref(), (&self.outputs, precision))
    }
}
