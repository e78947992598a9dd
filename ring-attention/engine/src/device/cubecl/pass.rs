//! What the forward and the backward pass have in common.

use std::ops::Range;

use cubecl::prelude::*;

use super::{
    buffer::{GpuBuffer, strides},
    code::{
        block::GridLaunch,
        scores::{ScoringLaunch, Switches},
    },
    dtype::float,
    queue::Queue,
    tables::{self, Table},
    tiling::Tiling,
};
use crate::{
    device::{Dense, Geometry, KvBlock, Params},
    error::Result,
    spec::Precision,
};

pub(super) struct Pass<'a> {
    pub(super) queue: &'a Queue,
    pub(super) params: Params<'a, GpuBuffer>,
    pub(super) kv_heads: Range<usize>,
    facts: GpuBuffer,
}

impl<'a> Pass<'a> {
    pub(super) fn new(queue: &'a Queue, params: Params<'a, GpuBuffer>) -> Result<Self> {
        Ok(Self { queue, params, kv_heads: 0..0, facts: queue.allocate(&[], 4)? })
    }

    pub(super) fn begin(&mut self, kv_heads: Range<usize>) -> Result<()> {
        if self.params.use_positions() {
            self.facts =
                self.queue.upload(&tables::facts(self.queue, &self.params, kv_heads.clone())?)?;
        }
        self.kv_heads = kv_heads;
        Ok(())
    }

    /// How many rows of queries share one K/V head.
    pub(super) fn head_rows(&self) -> usize {
        self.params.dims.heads_per_kv() * self.params.dims.queries
    }

    /// The head chunk's rows of queries, as a range within all of the rank's.
    pub(super) fn rows(&self) -> Range<usize> {
        self.kv_heads.start * self.head_rows()..self.kv_heads.end * self.head_rows()
    }

    /// The tiling of a launch whose cubes own so many `rows` in all.
    pub(super) fn tiling(&self, rows: usize) -> Result<Tiling> {
        Tiling::choose(
            self.queue.client.properties(),
            &self.params.dims,
            rows,
            self.params.precision,
        )
    }

    /// An input, as the kernels take it.
    pub(super) fn input(&self, memory: &GpuBuffer, tiling: &Tiling) -> BufferArg {
        memory.of(tiling.vector * self.params.precision.element().size())
    }

    /// The elements of a key or a value that are read at once.
    pub(super) fn key_vector(&self, tiling: &Tiling) -> usize {
        if self.params.quantization.is_some() { size_of::<u32>() } else { tiling.vector }
    }

    /// The element types of the inputs, the tiles, the bias and the dense mask.
    pub(super) fn types(&self, tiling: &Tiling) -> Result<[ElemType; 4]> {
        let Params { precision, ref bias, ref visible, .. } = self.params;
        let of_bias =
            bias.as_ref().map(|bias| Precision::of("bias", bias.view.dtype())).transpose()?;
        Ok([
            float(precision),
            float(if tiling.side > 0 { precision } else { Precision::F32 }),
            float(of_bias.unwrap_or(Precision::F32)),
            self.queue.word(visible.as_ref().map_or(4, |mask| mask.view.dtype().size())),
        ])
    }

    pub(super) fn scoring<B: Float, V: Int>(&self) -> ScoringLaunch<B, V> {
        let (options, bias, visible) =
            (self.params.scores, self.params.bias.as_ref(), self.params.visible.as_ref());
        let array = |dense: Option<&Dense<GpuBuffer>>| {
            dense.map_or_else(
                || self.facts.of(4),
                |dense| dense.view.memory.of(dense.view.dtype().size()),
            )
        };
        let step = |dense: Option<&Dense<GpuBuffer>>| dense.map_or(0, Dense::key_step);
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

    /// Describes a launch over some `heads` of a block, counted within the head chunk, in which so
    /// many cubes split each sweep.
    pub(super) fn grid(
        &self,
        launch: &Launch,
        heads: Range<usize>,
        splits: usize,
    ) -> (CubeCount, GridLaunch) {
        let (Launch { block, table, words, grad_out, .. }, vector) = (launch, launch.tiling.vector);
        let grid = GridLaunch::new(
            words.of(4),
            heads.start,
            heads.end,
            table.tiles,
            splits,
            self.params.dims.queries,
            self.rows().start,
            strides(self.params.q.geometry, vector),
            strides(grad_out.unwrap_or(self.params.q.geometry), vector),
            block.arrays.k.stride / self.key_vector(launch.tiling),
            block.arrays.v.stride / self.key_vector(launch.tiling),
            table.has_gaps,
            table.is_paged,
        );
        (self.queue.grid(heads.len() * table.tiles * splits), grid)
    }
}

/// A block, and how the cubes of a launch divide it.
pub(super) struct Launch<'a> {
    pub(super) block: &'a KvBlock<'a, GpuBuffer>,
    pub(super) tiling: &'a Tiling,
    pub(super) table: &'a Table,
    /// The table, on the device.
    pub(super) words: &'a GpuBuffer,
    /// Only the backward pass has it.
    pub(super) grad_out: Option<Geometry>,
}
