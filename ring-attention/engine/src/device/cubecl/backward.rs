//! The backward pass. Each gradient has a sweep of its own, by cubes that own its rows, so every sum
//! has one writer and a fixed order.

use std::ops::Range;

use comm_core::segments;
use cubecl::prelude::CubeDim;

use super::{
    buffer::{GpuBuffer, strides},
    code::{
        differentiate::{Of, differentiate},
        rows::{self, STATISTICS},
    },
    dtype::float,
    pass::{Launch, Pass},
    queue::Queue,
    tables::{Owner, Table},
    tiling,
};
use crate::{
    device::{
        Combine, Kernel, KernelGradients, KvBlock, KvGradients, Monitor, Params, RowGradients,
        RowTerms, Upstream, View, sweeps::pairs,
    },
    error::Result,
    spec::{Dimensions, Precision, Softmax},
};

pub(super) struct BackwardKernel<'a> {
    pass: Pass<'a>,
    upstream: Upstream<View<'a, GpuBuffer>>,
    /// The [`STATISTICS`] of each query.
    statistics: GpuBuffer,
    /// The f32 gradients of the chunk's queries.
    state: Option<GpuBuffer>,
    gradients: KernelGradients<'a, GpuBuffer>,
    /// Whether the bias has an element for each key, and wants its gradient.
    sweeps_bias: bool,
}

impl<'a> BackwardKernel<'a> {
    pub(super) fn new(
        queue: &'a Queue,
        params: Params<'a, GpuBuffer>,
        upstream: Upstream<View<'a, GpuBuffer>>,
        mut gradients: KernelGradients<'a, GpuBuffer>,
    ) -> Result<Self> {
        let Dimensions { batch, heads, queries, head_dim, value_dim, .. } = params.dims;
        let by_key =
            params.bias.as_ref().filter(|bias| !bias.is_flat()).zip(gradients.bias.as_mut());
        let sweeps_bias = by_key.is_some();
        if let Some((bias, sums)) = by_key {
            sums.clear(queue.fit(&bias.view.shape(), 4)?);
        }

        let (count, element) = (batch * heads * queries, params.precision.element().size());
        let statistics = queue.allocate(&[count, STATISTICS], 4)?;
        let vector = tiling::vector(head_dim).min(tiling::vector(value_dim));
        let ((cubes, threads), Upstream { softmax, out, grad_out, grad_lse }) =
            (queue.spread(count), upstream);
        rows::statistics::launch(
            &queue.client,
            cubes,
            threads,
            vector,
            softmax.memory.of(4),
            out.memory.of(4 * vector),
            grad_out.memory.of(element * vector),
            grad_lse.memory.of(4),
            statistics.of(4),
            strides(out.geometry, vector),
            strides(grad_out.geometry, vector),
            strides(grad_lse.geometry, 1),
            count,
            value_dim / vector,
            float(params.precision),
        );
        let pass = Pass::new(queue, params)?;
        Ok(Self { pass, upstream, statistics, state: None, gradients, sweeps_bias })
    }

    /// Waits for the device, and returns a function from each query to its terms.
    fn read_terms(&self) -> Result<impl Fn([usize; 3]) -> RowTerms + use<>> {
        let Upstream { softmax, grad_lse, .. } = self.upstream;
        let read = |buffer: &GpuBuffer| {
            buffer.download().map(|bytes| bytemuck::pod_collect_to_vec::<u8, f32>(&bytes))
        };
        let (of_softmax, of_grad_lse) = (softmax.geometry, grad_lse.geometry);
        let (softmax, statistics, grad_lse) =
            (read(softmax.memory)?, read(&self.statistics)?, read(grad_lse.memory)?);
        Ok(move |query| {
            let row = of_softmax.start(query) / Softmax::COLUMNS;
            RowTerms {
                softmax: Softmax::from_row(softmax.as_chunks().0[row]),
                product: statistics[(row + 1) * STATISTICS - 1].into(),
                grad_lse: grad_lse[of_grad_lse.start(query)],
            }
        })
    }

    /// Adds a block's share of one gradient to its `sums`.
    fn sweep(&self, of: Of, block: &KvBlock<GpuBuffer>, sums: &GpuBuffer) -> Result<()> {
        let (pass @ Pass { queue, params, .. }, grad_out) = (&self.pass, self.upstream.grad_out);
        let (queries, keys) =
            ([params.q.memory, grad_out.memory], [block.arrays.k.memory, block.arrays.v.memory]);
        let (owner, own, others, rows) = match of {
            Of::Queries => (Owner::Queries, queries, keys, pass.head_rows()),
            _ => (Owner::Keys, keys, queries, usize::MAX),
        };
        let tiling = &pass.tiling(rows)?;
        let table = &Table::new(&block.heads, owner, tiling, tiling.vector);
        let words = &queue.upload(&table.words)?;
        let launch = Launch { block, tiling, table, words, grad_out: Some(grad_out.geometry) };

        // Heads that share elements of the bias take turns.
        let whole = [params.dims.batch, params.dims.heads];
        let shared = params.bias.as_ref().is_some_and(|bias| bias.view.shape()[..2] != whole);
        let together = if of == Of::Bias && shared { 1 } else { block.heads.len() };
        for first in (0..block.heads.len()).step_by(together) {
            let (cubes, grid) = pass.grid(&launch, first..first + together, 1);
            differentiate::launch(
                &queue.client,
                cubes,
                CubeDim::new_1d(tiling.threads() as u32),
                tiling.vector,
                pass.input(own[0], tiling),
                pass.input(own[1], tiling),
                pass.input(others[0], tiling),
                pass.input(others[1], tiling),
                self.statistics.of(4),
                pass.scoring(),
                grid,
                sums.of(4),
                of,
                *tiling,
                pass.types(tiling)?,
            );
        }
        Ok(())
    }
}

impl Kernel<GpuBuffer> for BackwardKernel<'_> {
    fn name(&self) -> &'static str {
        self.pass.tiling(self.pass.head_rows()).map_or("tiles", |tiling| tiling.name())
    }

    fn begin_chunk(&mut self, kv_heads: Range<usize>) -> Result<()> {
        self.pass.begin(kv_heads)?;
        let shape = [self.pass.rows().len(), self.pass.params.dims.head_dim];
        let zeros = |_| self.pass.queue.zeros(&shape, Precision::F32);
        self.state = self.gradients.q.as_ref().map(zeros).transpose()?;
        Ok(())
    }

    fn update(
        &mut self,
        block: &KvBlock<GpuBuffer>,
        gradients: KvGradients<GpuBuffer>,
        monitor: Monitor,
    ) -> Result<()> {
        let pairs = pairs(&block.heads, self.pass.params.dims.heads_per_kv());
        if pairs == 0 {
            return Ok(());
        }
        for (of, sums) in [
            (Of::Queries, self.state.as_ref()),
            (Of::Keys, gradients.k.as_deref()),
            (Of::Values, gradients.v.as_deref()),
            (Of::Bias, self.gradients.bias.as_deref().filter(|_| self.sweeps_bias)),
        ] {
            sums.map(|sums| self.sweep(of, block, sums)).transpose()?;
        }
        self.pass.queue.start()?;
        monitor(pairs)
    }

    fn end_chunk(&mut self) -> Result<()> {
        let Some((sums, grad_q)) = self.state.take().zip(self.gradients.q.as_mut()) else {
            return Ok(());
        };
        sums.round_into(grad_q.view_mut(), self.pass.rows())
    }

    fn finish(&mut self) -> Result<()> {
        let sums = RowGradients::new(&self.pass.params, &self.gradients, || self.read_terms())?;
        sums.write_sinks(&mut self.gradients);
        let Some((sums, result)) = sums.flat_bias.zip(self.gradients.bias.as_mut()) else {
            return Ok(());
        };
        let all = 0..size_of_val(&sums[..]);
        result.combine(
            Combine::Replace,
            &self.pass.queue.upload(&sums)?,
            segments([all.clone()], [all]),
        )
    }
}
