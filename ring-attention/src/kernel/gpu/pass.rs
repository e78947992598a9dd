//! What the forward and the backward pass have in common.

use std::ops::Range;

use cubecl::prelude::*;

use super::{
    Buffer, Gpu,
    code::{
        block::LayoutLaunch,
        scores::{ScoringLaunch, Switches},
    },
    float,
    tables::{self, Table},
    tiling::Tiling,
};
use crate::{
    Result,
    kernel::{Block, Dense, Precision, Rows, Task},
};

pub(super) struct Pass<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) task: Task<'a, Buffer>,
    pub(super) piece: Range<usize>,
    facts: Buffer,
}

impl<'a> Pass<'a> {
    pub(super) fn new(gpu: &'a Gpu, task: Task<'a, Buffer>) -> Result<Self> {
        Ok(Self { gpu, task, piece: 0..0, facts: gpu.allocate(&[], 4)? })
    }

    pub(super) fn begin(&mut self, units: Range<usize>) -> Result<()> {
        if self.task.options.use_positions() {
            self.facts = self.gpu.upload(&tables::facts(&self.task, units.clone())?)?;
        }
        self.piece = units;
        Ok(())
    }

    /// A unit's rows of queries.
    pub(super) fn unit_rows(&self) -> usize {
        self.task.dims.group() * self.task.dims.queries
    }

    /// The piece's, among all of the rank's.
    pub(super) fn rows(&self) -> Range<usize> {
        self.piece.start * self.unit_rows()..self.piece.end * self.unit_rows()
    }

    /// For cubes that share so many `rows` between them.
    pub(super) fn tiling(&self, rows: usize) -> Result<Tiling> {
        Tiling::choose(self.gpu.client.properties(), &self.task.dims, rows, self.task.precision)
    }

    /// An input, as the kernels take it.
    pub(super) fn input(&self, rows: &Rows<Buffer>, tiling: &Tiling) -> BufferArg {
        rows.memory.of(tiling.vector * self.task.precision.element().size())
    }

    /// Those of the inputs, the tiles, the bias and the dense mask.
    pub(super) fn types(&self, tiling: &Tiling) -> [ElemType; 4] {
        let Task { precision, options, .. } = self.task;
        [
            float(precision),
            float(if tiling.side > 0 { precision } else { Precision::F32 }),
            float(options.bias.as_ref().map_or(Precision::F32, |(_, precision)| *precision)),
            self.gpu.word(options.visible.as_ref().map_or(4, |mask| mask.element.size())),
        ]
    }

    pub(super) fn scoring<B: Float, V: Int>(&self) -> ScoringLaunch<B, V> {
        let options = self.task.options;
        let (bias, visible) =
            (options.bias.as_ref().map(|(bias, _)| bias), options.visible.as_ref());
        let array = |dense: Option<&Dense<Buffer>>| {
            dense.map_or_else(
                || self.facts.of(4),
                |dense| dense.rows.memory.of(dense.element.size()),
            )
        };
        let step = |dense: Option<&Dense<Buffer>>| dense.map_or(0, |d| usize::from(!d.is_flat()));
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

    /// For some `units` of a block, counted within the piece, with so many cubes to a sweep.
    pub(super) fn layout(
        &self,
        (block, units): (&Block<Buffer>, Range<usize>),
        (table, words): (&Table, &Buffer),
        splits: usize,
    ) -> (CubeCount, LayoutLaunch) {
        let (dims, element) = (self.task.dims, self.task.precision.element().size());
        let layout = LayoutLaunch::new(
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
        (self.gpu.grid(units.len() * table.tiles * splits), layout)
    }
}
