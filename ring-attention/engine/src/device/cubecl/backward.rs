//! The backward pass. Each gradient has a sweep of its own, by cubes that own its rows, so every sum
//! has one writer and a fixed order.

use std::ops::Range;

use cubecl::{bytes::Bytes, prelude::CubeDim};

use super::{
    Gpu, GpuBuffer,
    code::{
        differentiate::{Of, differentiate},
        rows::{self, STATISTICS},
    },
    float,
    pass::Pass,
    tables::{Owner, Table, pairs},
    tiling, wait,
};
use crate::{
    device::{Kernel, Monitor, Params, RowGradients, RowTerms, Upstream},
    error::Result,
    spec::{Dimensions, Precision, Softmax, Wanted},
};

pub(crate) struct BackwardKernel<'a> {
    pass: Pass<'a>,
    wanted: Wanted,
    /// Of the gradients of k and v.
    of_keys: Precision,
    upstream: Upstream<'a, GpuBuffer>,
    /// For each query, its [`STATISTICS`].
    statistics: GpuBuffer,
    /// The f32 gradients of the kv_heads's queries.
    state: Option<GpuBuffer>,
    /// Of q, k and v, and of a bias that has an element for each key.
    gradients: [Option<GpuBuffer>; 4],
}

impl<'a> BackwardKernel<'a> {
    /// Each array of `upstream` is a whole buffer.
    pub(crate) fn new(
        gpu: &'a Gpu,
        params: Params<'a, GpuBuffer>,
        upstream: Upstream<'a, GpuBuffer>,
        (wanted, of_keys): (Wanted, Precision),
    ) -> Result<Self> {
        let Dimensions { batch, heads, kv_heads, queries, keys, head_dim, value_dim } = params.dims;
        let allocate = |wanted: bool, shape: [usize; 4], of: Precision| {
            wanted.then(|| gpu.allocate(&shape, of.element().size())).transpose()
        };
        let bias = params.options.bias.as_ref().filter(|(bias, _)| wanted.bias && !bias.is_flat());
        let gradients = [
            allocate(wanted.q, [batch, heads, queries, head_dim], params.precision)?,
            allocate(wanted.k, [batch, kv_heads, keys, head_dim], of_keys)?,
            allocate(wanted.v, [batch, kv_heads, keys, value_dim], of_keys)?,
            bias.map(|(bias, _)| gpu.zeros(&bias.shape, Precision::F32)).transpose()?,
        ];

        let (count, element) = (batch * heads * queries, params.precision.element().size());
        let (statistics, vector) =
            (gpu.allocate(&[count, STATISTICS], 4)?, tiling::vector(&params.dims));
        let (cubes, threads) = gpu.spread(count);
        rows::statistics::launch(
            &gpu.client,
            cubes,
            threads,
            vector,
            upstream.saved.softmax.memory.of(4),
            upstream.saved.out.memory.of(4 * vector),
            upstream.grad_out.memory.of(element * vector),
            upstream.grad_lse.memory.of(4),
            statistics.of(4),
            count,
            value_dim / vector,
            float(params.precision),
        );
        let pass = Pass::new(gpu, params)?;
        Ok(Self { pass, wanted, of_keys, upstream, statistics, state: None, gradients })
    }

    /// The gradients of q, k and v, then of the sinks and the bias, which are f32.
    pub(crate) fn into_results(self) -> Result<[Option<GpuBuffer>; 5]> {
        let Pass { gpu, params: Params { dims, options, .. }, .. } = &self.pass;
        let RowGradients { sinks, flat_bias } =
            RowGradients::new(dims, options, self.wanted, || self.read_terms())?;
        let upload = |sums: Option<Vec<f32>>| sums.map(|sums| gpu.upload(&sums)).transpose();
        let [q, k, v, bias] = self.gradients;
        Ok([q, k, v, upload(sinks)?, bias.or(upload(flat_bias)?)])
    }

    /// Waits for the device.
    fn read_terms(&self) -> Result<impl Iterator<Item = RowTerms> + use<>> {
        let Upstream { saved, grad_lse, .. } = &self.upstream;
        let reads =
            [&*saved.softmax.memory, &self.statistics, &grad_lse.memory].map(GpuBuffer::read);
        let [softmax, statistics, grad_lse] = reads.map(|read| {
            wait(read, || Ok(()))
                .map(|bytes: Bytes| bytemuck::pod_collect_to_vec::<u8, f32>(&bytes))
        });
        let (softmax, statistics, grad_lse) = (softmax?, statistics?, grad_lse?);
        Ok((0..).map(move |row: usize| RowTerms {
            softmax: Softmax::from_row(softmax.as_chunks().0[row]),
            product: statistics[(row + 1) * STATISTICS - 1].into(),
            grad_lse: grad_lse[row],
        }))
    }

    /// Adds a block's share of one gradient to its `sums`.
    fn sweep(&self, of: Of, block: &Block<GpuBuffer>, sums: &GpuBuffer) -> Result<()> {
        let pass @ Pass { gpu, params, .. } = &self.pass;
        let (queries, keys) = ([params.q, &self.upstream.grad_out], [block.keys, block.values]);
        let (owner, own, others, rows) = match of {
            Of::Queries => (Owner::Queries, queries, keys, pass.unit_rows()),
            _ => (Owner::Keys, keys, queries, usize::MAX),
        };
        let tiling = &pass.tiling(rows)?;
        let table = Table::new(&block.units, owner, tiling.rows, tiling.group);
        let words = gpu.upload(&table.words)?;

        // Units that share elements of the bias take turns.
        let whole = [params.dims.batch, params.dims.heads];
        let shared = params.options.bias.as_ref().is_some_and(|(bias, _)| bias.shape[..2] != whole);
        let together = if of == Of::Bias && shared { 1 } else { block.units.len() };
        for first in (0..block.units.len()).step_by(together) {
            let (cubes, grid) = pass.grid((block, first..first + together), (&table, &words), 1);
            differentiate::launch(
                &gpu.client,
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
                pass.types(tiling),
            );
        }
        Ok(())
    }
}

impl Kernel for BackwardKernel<'_> {
    type Storage = GpuBuffer;

    fn needs(&self) -> Needs {
        let positions = self.pass.params.options.use_positions();
        Needs { positions, sums: [self.wanted.k, self.wanted.v] }
    }

    fn begin(&mut self, units: Range<usize>) -> Result<()> {
        self.pass.begin(units)?;
        let shape = [self.pass.rows().len(), self.pass.params.dims.head_dim];
        self.state =
            self.wanted.q.then(|| self.pass.gpu.zeros(&shape, Precision::F32)).transpose()?;
        Ok(())
    }

    fn update(
        &mut self,
        block: &Block<GpuBuffer>,
        sums: Sums<GpuBuffer>,
        monitor: Monitor,
    ) -> Result<()> {
        let pairs = pairs(&block.units, self.pass.params.dims.heads_per_kv());
        if pairs == 0 {
            return Ok(());
        }
        let [of_k, of_v] = sums.map(|sums| sums.map(|sums| &*sums));
        let targets = [self.state.as_ref(), of_k, of_v, self.gradients[3].as_ref()];
        for (of, sums) in [Of::Queries, Of::Keys, Of::Values, Of::Bias].into_iter().zip(targets) {
            sums.map(|sums| self.sweep(of, block, sums)).transpose()?;
        }
        self.pass.gpu.start()?;
        monitor(pairs)
    }

    fn finish(&mut self, sums: Sums<GpuBuffer>) -> Result<()> {
        let Params { dims, precision, .. } = self.pass.params;
        let [of_k, of_v] = sums.map(|sums| sums.map(|sums| &*sums));
        let arrays = [
            (self.state.as_ref(), self.pass.unit_rows() * dims.head_dim, precision),
            (of_k, dims.keys * dims.head_dim, self.of_keys),
            (of_v, dims.keys * dims.value_dim, self.of_keys),
        ];
        for (gradient, (sums, each, precision)) in self.gradients.iter_mut().zip(arrays) {
            if let (Some(gradient), Some(sums)) = (gradient, sums) {
                let kv_heads = &self.pass.kv_heads;
                gradient.narrow((kv_heads.start * each, kv_heads.len() * each), sums, precision);
            }
        }
        Ok(())
    }
}
