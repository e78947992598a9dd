//! The forward pass: each block gives partial results, which merge into the running state.

use std::ops::Range;

use cubecl::prelude::CubeDim;

use super::{
    Buffer, Gpu,
    code::{arrays, attend::attend},
    float,
    pass::Pass,
    tables::{Owner, Table, pairs},
    tiling::Tiling,
};
use crate::{
    Dimensions, Result,
    kernel::{Block, Kernel, Monitor, Needs, PARTIAL, Precision, Sums, Task},
};

/// With fewer cubes than this, as in decoding, several share a sweep, down to so many keys each.
const CUBES: usize = 512;
const KEYS: usize = 256;

pub(crate) struct Forward<'a> {
    pass: Pass<'a>,
    tiling: Tiling,
    /// The piece's partial results, once it has any.
    state: Option<Buffer>,
    results: [Buffer; 2],
    /// Whether the first of them takes the partial results themselves.
    partial: bool,
}

fn allocate(gpu: &Gpu, dims: &Dimensions, columns: usize, of: Precision) -> Result<[Buffer; 2]> {
    let shape = [dims.batch, dims.heads, dims.queries, columns];
    Ok([gpu.allocate(&shape, of.element().size())?, gpu.allocate(&shape[..3], 4)?])
}

/// Turns the partial results for some `rows` into those rows of the output and the log-sum-exp.
fn conclude_rows(
    state: &Buffer,
    (rows, columns): (Range<usize>, usize),
    ([out, lse], precision): (&[Buffer; 2], Precision),
) {
    let (gpu, count) = (&state.gpu, rows.len() * columns);
    let (cubes, threads) = gpu.spread(count);
    arrays::conclude::launch(
        &gpu.client,
        cubes,
        threads,
        state.of(4),
        out.of(precision.element().size()),
        lse.of(4),
        rows.start,
        count,
        columns,
        float(precision),
    );
}

/// The output and the log-sum-exp, from partial results over all the keys.
pub(crate) fn conclude(state: &Buffer, dims: &Dimensions, of: Precision) -> Result<[Buffer; 2]> {
    let results = allocate(&state.gpu, dims, dims.value_dim, of)?;
    let rows = 0..dims.batch * dims.heads * dims.queries;
    conclude_rows(state, (rows, dims.value_dim), (&results, of));
    Ok(results)
}

impl<'a> Forward<'a> {
    pub(crate) fn new(gpu: &'a Gpu, task: Task<'a, Buffer>, partial: bool) -> Result<Self> {
        let results = match partial {
            true => allocate(gpu, &task.dims, PARTIAL + task.dims.value_dim, Precision::F32)?,
            false => allocate(gpu, &task.dims, task.dims.value_dim, task.precision)?,
        };
        let pass = Pass::new(gpu, task)?;
        let tiling = pass.tiling(pass.unit_rows(), false)?;
        Ok(Self { pass, tiling, state: None, results, partial })
    }

    /// With the name of the kernel.
    pub(crate) fn into_results(self) -> ([Buffer; 2], &'static str) {
        (self.results, self.tiling.name())
    }

    fn columns(&self) -> usize {
        PARTIAL + self.pass.task.dims.value_dim
    }

    /// The state of queries that have seen no key, but have seen their sinks.
    fn blank(&self) -> Result<Buffer> {
        let (Pass { gpu, task, .. }, rows) = (&self.pass, self.pass.rows());
        let sinks = task.options.sinks.as_deref().unwrap_or(&[f32::NEG_INFINITY]);
        let state = gpu.allocate(&[rows.len(), self.columns()], 4)?;
        let count = rows.len() * self.columns();
        let (cubes, threads) = gpu.spread(count);
        arrays::blank::launch(
            &gpu.client,
            cubes,
            threads,
            gpu.upload(sinks)?.of(4),
            state.of(4),
            rows.start,
            count,
            self.columns(),
            task.dims.queries,
            sinks.len(),
        );
        Ok(state)
    }
}

impl Kernel for Forward<'_> {
    type Storage = Buffer;

    fn needs(&self) -> Needs {
        Needs { positions: self.pass.task.options.use_positions(), sums: [false; 2] }
    }

    fn begin(&mut self, units: Range<usize>) -> Result<()> {
        self.pass.begin(units)?;
        let has_sinks = self.pass.task.options.sinks.is_some() && !self.pass.rows().is_empty();
        self.state = has_sinks.then(|| self.blank()).transpose()?;
        Ok(())
    }

    fn update(&mut self, block: &Block<Buffer>, _: Sums<Buffer>, monitor: Monitor) -> Result<()> {
        let (pass @ Pass { gpu, task, .. }, tiling) = (&self.pass, &self.tiling);
        let pairs = pairs(&block.units, tiling.group);
        if pairs == 0 {
            return Ok(());
        }
        let table = Table::new(&block.units, Owner::Queries, tiling.rows, tiling.group);
        let units = block.units.len();
        let splits = (CUBES / (units * table.tiles)).min(table.sweep / KEYS).max(1);
        let shape = [splits, pass.rows().len(), self.columns()];
        let (parts, words) = (gpu.allocate(&shape, 4)?, gpu.upload(&table.words)?);
        let (cubes, layout) = pass.layout((block, 0..units), (&table, &words), splits);
        attend::launch(
            &gpu.client,
            cubes,
            CubeDim::new_1d(tiling.threads() as u32),
            tiling.vector,
            pass.input(task.q, tiling),
            pass.input(block.keys, tiling),
            pass.input(block.values, tiling),
            pass.scoring(),
            layout,
            parts.of(4),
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
                arrays::merge::launch(
                    client, cubes, threads, own, parts, both, count, columns, skip, splits,
                );
                merged
            }
        });
        gpu.start()?;
        monitor(pairs)
    }

    fn finish(&mut self, _: Sums<Buffer>) -> Result<()> {
        let (rows, columns) = (self.pass.rows(), self.columns());
        if rows.is_empty() {
            return Ok(());
        }
        let state = self.state.take().map_or_else(|| self.blank(), Ok)?;
        if self.partial {
            let place = (rows.start * columns, rows.len() * columns);
            self.results[0].narrow(place, &state, Precision::F32);
        } else {
            let precision = self.pass.task.precision;
            conclude_rows(&state, (rows, columns - PARTIAL), (&self.results, precision));
        }
        Ok(())
    }
}
