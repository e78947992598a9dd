//! What the forward and the backward pass have in common.

use std::ops::Range;

use cubecl::prelude::*;

use super::{
    Gpu, GpuBuffer,
    code::{
        block::GridLaunch,
        scores::{ScoringLaunch, Switches},
    },
    float,
    tables::{self, Table},
    tiling::Tiling,
};
use crate::{
    device::{Dense, Params},
    error::Result,
    spec::Precision,
};

pub(super) struct Pass<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) params: Params<'a, GpuBuffer>,
    pub(super) kv_heads: Range<usize>,
    facts: GpuBuffer,
}

impl<'a> Pass<'a> {
    pub(super) fn new(gpu: &'a Gpu, params: Params<'a, GpuBuffer>) -> Result<Self> {
        Ok(Self { gpu, params, kv_heads: 0..0, facts: gpu.allocate(&[], 4)? })
    }

    pub(super) fn begin(&mut self, units: Range<usize>) -> Result<()> {
        if self.params.options.use_positions() {
            self.facts = self.gpu.upload(&tables::facts(&self.params, units.clone())?)?;
        }
        self.kv_heads = units;
        Ok(())
    }

    /// A unit's rows of queries.
    pub(super) fn unit_rows(&self) -> usize {
        self.params.dims.heads_per_kv() * self.params.dims.queries
    }

    /// The kv_heads's, among all of the rank's.
    pub(super) fn rows(&self) -> Range<usize> {
        self.kv_heads.start * self.unit_rows()..self.kv_heads.end * self.unit_rows()
    }

    /// For cubes that share so many `rows` between them.
    pub(super) fn tiling(&self, rows: usize) -> Result<Tiling> {
        Tiling::choose(self.gpu.client.properties(), &self.params.dims, rows, self.params.precision)
    }

    /// An input, as the kernels take it.
    pub(super) fn input(&self, rows: &Rows<GpuBuffer>, tiling: &Tiling) -> BufferArg {
        rows.memory.of(tiling.vector * self.params.precision.element().size())
    }

    /// Those of the inputs, the tiles, the bias and the dense mask.
    pub(super) fn types(&self, tiling: &Tiling) -> [ElemType; 4] {
        let Params { precision, options, .. } = self.params;
        [
            float(precision),
            float(if tiling.side > 0 { precision } else { Precision::F32 }),
            float(options.bias.as_ref().map_or(Precision::F32, |(_, precision)| *precision)),
            self.gpu.word(options.visible.as_ref().map_or(4, |mask| mask.element.size())),
        ]
    }

    pub(super) fn scoring<B: Float, V: Int>(&self) -> ScoringLaunch<B, V> {
        let options = self.params.options;
        let (bias, visible) =
            (options.bias.as_ref().map(|(bias, _)| bias), options.visible.as_ref());
        let array = |dense: Option<&Dense<GpuBuffer>>| {
            dense.map_or_else(
                || self.facts.of(4),
                |dense| dense.rows.memory.of(dense.element.size()),
            )
        };
        let step =
            |dense: Option<&Dense<GpuBuffer>>| dense.map_or(0, |d| usize::from(!d.is_flat()));
        let switches = Switches {
            softcap: options.softcap.is_some(),
            bias: bias.is_some(),
            alibi: options.alibi.is_some(),
            visible: visible.is_some(),
            dropout: options.dropout.is_some(),
        };
        ScoringLaunch::new(
            self.facts.of(4),
            array(bias),
            array(visible),
            step(bias),
            step(visible),
            options.scale,
            options.softcap.unwrap_or(1.0),
            options.dropout.as_ref().map_or(0, |dropout| dropout.threshold),
            options.dropout.as_ref().map_or(1.0, |dropout| dropout.boost),
            f32::NEG_INFINITY,
            switches,
        )
    }

    /// For some `units` of a block, counted within the kv_heads, with so many cubes to a sweep.
    pub(super) fn grid(
        &self,
        (block, units): (&Block<GpuBuffer>, Range<usize>),
        (table, words): (&Table, &GpuBuffer),
        splits: usize,
    ) -> (CubeCount, GridLaunch) {
        let (dims, element) = (self.params.dims, self.params.precision.element().size());
        let grid = GridLaunch::new(
            words.of(4),
            units.start,
            units.end,
            table.tiles,
            splits,
            dims.queries,
            self.rows().start,
            block.keys.offset / (dims.head_dim * element),
            block.values.offset / (dims.value_dim * element),
        );
        (self.gpu.grid(units.len() * table.tiles * splits), grid)
    }
}
