//! The backward pass: one launch for each block adds to all the gradients.
#![allow(unsafe_code)]

use std::ops::Range;

use comm_core::{ElementType, Segment};

use super::{
    super::{Cuda, CudaBuffer, Function, Launch, hopper::Hopper},
    arguments::{Array, Backward, Block, Dense},
    pass::{Pass, address, check_alignment},
    prepared::PreparedChunk,
    shapes::{BackwardShape, Needs},
    sources::{BACKWARD, source},
    tasks::{Owner, Tiling},
};
use crate::{
    device::{
        Device, Geometry, Goal, Kernel, KernelGradients, KvBlock, KvGradients, Monitor, Params,
        RowGradients, RowTerms, Upstream, View, sweeps::pairs,
    },
    error::Result,
    spec::Softmax,
};

/// What `prepare` writes of a query for the host: its softmax, dO·O, and the gradient of its log-sum-exp.
const TERMS: usize = Softmax::COLUMNS + 2;
/// No task should have more than this part of a multiprocessor's work.
const SHARES: usize = 4;
/// At least so many heads run side by side. The tasks of one head start one after the other, since they
/// take turns at its first tile.
const LEAST_BAND: u32 = 4;

pub(super) struct BackwardKernel<'a> {
    pass: Pass<'a>,
    upstream: Upstream<View<'a, CudaBuffer>>,
    gradients: KernelGradients<'a, CudaBuffer>,
    shape: BackwardShape,
    /// The kernel that takes the blocks instead, on tiles of that shape.
    hopper: Option<Hopper>,
    /// Absent unless the bias has an element for each key, and wants its gradient.
    grad_bias: Option<Dense>,
    /// The [`TERMS`] of all queries, if a gradient follows from them.
    terms: Option<CudaBuffer>,
    chunk: Option<PreparedChunk>,
}

impl<'a> BackwardKernel<'a> {
    pub(super) fn new(
        cuda: &'a Cuda,
        params: Params<'a, CudaBuffer>,
        upstream: Upstream<View<'a, CudaBuffer>>,
        mut gradients: KernelGradients<'a, CudaBuffer>,
    ) -> Result<Self> {
        check_alignment("the gradient of the output", upstream.grad_out.geometry)?;
        let (pass, mut grad_bias) = (Pass::new(cuda, params)?, None);
        let by_key = pass.params.bias.as_ref().filter(|bias| !bias.is_flat());
        if let Some((bias, sums)) = by_key.zip(gradients.bias.as_deref_mut()) {
            let geometry = Geometry::contiguous(ElementType::F32, bias.view.shape());
            cuda.clear(sums, geometry.bytes()?)?;
            grad_bias = Some(Dense { array: Array::new(sums, geometry), ..pass.scoring.bias });
        }
        let by_row = gradients.sinks.is_some() || (gradients.bias.is_some() && grad_bias.is_none());
        let terms =
            by_row.then(|| cuda.scratch(&pass.params.dims.per_query(TERMS), 4)).transpose()?;
        let needs = Needs::of(&pass);
        let mut shape = BackwardShape::new(&needs, grad_bias.is_some()).tuned(&pass, &needs)?;
        let hopper = Hopper::choose(&pass, Goal::Training)?;
        if let Some(hopper) = hopper {
            (shape.warps, shape.queries) = (Hopper::ROWS / 16, hopper.queries());
        }
        Ok(Self { pass, upstream, gradients, shape, hopper, grad_bias, terms, chunk: None })
    }

    fn is_ordered(&self) -> bool {
        self.gradients.q.is_some() && self.pass.cuda.is_deterministic()
    }

    fn function(&self, launch: &Launch) -> Result<Function> {
        let shape = &self.shape;
        let macros = [
            ("QUERIES", shape.queries),
            ("STAGES", shape.stages),
            ("HEAD_COLUMNS", shape.columns.k),
            ("VALUE_COLUMNS", shape.columns.v),
            ("SLICES", shape.slices),
            ("STAGED", shape.staged.into()),
            ("GRAD_BIAS", shape.grad_bias.into()),
            ("ORDERED", self.is_ordered().into()),
            ("THREADS", launch.threads),
            ("SHARED_BYTES", launch.shared),
            ("ARGUMENT_BYTES", size_of::<Backward>()),
        ];
        self.pass.cuda.function(&source(BACKWARD, self.pass.defines()?, &macros), "differentiate")
    }

    /// Adds a block's share to every gradient.
    fn launch(
        &self,
        chunk: &PreparedChunk,
        block: &KvBlock<CudaBuffer>,
        gradients: KvGradients<CudaBuffer>,
    ) -> Result<()> {
        let (pass @ Pass { cuda, params, .. }, shape) = (&self.pass, &self.shape);
        // Two tasks with the same keys would race for the elements of the bias.
        let shares = self.grad_bias.is_none().then(|| SHARES * pass.multiprocessors());
        let owner = Owner::Keys { ordered: self.is_ordered(), shares };
        let tiling = Tiling { rows: shape.queries, keys: shape.keys(), group: pass.group(), owner };
        let table = pass.table(block, &tiling)?;
        let element = params.precision.element().size();
        let row_bytes = (shape.columns.k + shape.columns.v) * element + shape.columns.k * 4;
        let whole = pass.block(block, &table, pass.head_rows() * row_bytes)?;

        let keys = block.heads.iter().map(|head| head.rows.len()).max().unwrap_or(0);
        let key_tiles = keys.div_ceil(shape.keys());
        let query_tiles = pass.head_rows().div_ceil(shape.queries);
        // Heads that share elements of the bias take turns.
        let all = [params.dims.batch, params.dims.heads];
        let shares_bias = params.bias.as_ref().is_some_and(|bias| bias.view.shape()[..2] != all);
        let heads = if self.grad_bias.is_some() && shares_bias { 1 } else { block.heads.len() };
        for first in (0..whole.heads).step_by(heads) {
            let counters =
                cuda.zeros(&[1 + heads * shape.slices * (query_tiles + key_tiles)], 4)?;
            let band = whole.band.max(LEAST_BAND).min(heads as u32);
            let arguments = Backward {
                block: Block { first_head: first, heads: heads as u32, band, ..whole },
                scoring: pass.scoring,
                prepared: chunk.arguments,
                grad_k: address(gradients.k.as_deref()),
                grad_v: address(gradients.v.as_deref()),
                grad_bias: self.grad_bias.unwrap_or_default(),
                counters: counters.address(),
                query_tiles: query_tiles as u32,
                key_tiles: key_tiles as u32,
            };
            if let Some(hopper) = self.hopper {
                // SAFETY: as below. Without a bias, this one launch has all the heads.
                return unsafe { hopper.differentiate(pass, block, &arguments, self.is_ordered()) };
            }
            let grid = [heads * table.sizes.tasks * shape.slices, 1, 1];
            let launch =
                Launch { grid, threads: 32 * shape.warps, shared: shape.shared(&Needs::of(pass)) };
            // SAFETY: the views have been checked against their memory, the table lists only rows of the
            // block, whose gradients the executor has allocated, and the rest was made for these sizes.
            unsafe { cuda.launch(self.function(&launch)?, launch, &arguments)? };
        }
        Ok(())
    }

    /// Waits for the device, and returns a function from each query to its terms.
    fn read_terms(&self) -> Result<impl Fn([usize; 3]) -> RowTerms + use<>> {
        let bytes = self.terms.as_ref().map(|terms| self.pass.cuda.download(terms)).transpose()?;
        let terms = bytemuck::pod_collect_to_vec::<u8, [f32; TERMS]>(&bytes.unwrap_or_default());
        let rows = Geometry::contiguous(ElementType::F32, self.pass.params.dims.per_query(1));
        Ok(move |query| {
            let [softmax @ .., product, grad_lse] = terms[rows.start(query)];
            RowTerms { softmax: Softmax::from_row(softmax), product: product.into(), grad_lse }
        })
    }
}

impl Kernel<CudaBuffer> for BackwardKernel<'_> {
    fn name(&self) -> &'static str {
        super::name(self.pass.params.precision, self.hopper)
    }

    fn begin_chunk(&mut self, kv_heads: Range<usize>) -> Result<()> {
        self.pass.kv_heads = kv_heads;
        let (shape, wants_q) = (self.pass.params.dims.per_query(TERMS), self.gradients.q.is_some());
        let terms =
            self.terms.as_ref().map(|terms| Array::packed(terms, shape, 0)).unwrap_or_default();
        let chunk =
            PreparedChunk::new(&self.pass, &self.upstream, self.shape.columns, wants_q, terms);
        self.chunk = Some(chunk?);
        Ok(())
    }

    fn update(
        &mut self,
        block: &KvBlock<CudaBuffer>,
        gradients: KvGradients<CudaBuffer>,
        monitor: Monitor,
    ) -> Result<()> {
        let pairs = pairs(&block.heads, self.pass.group());
        let Some(chunk) = self.chunk.as_ref().filter(|_| pairs > 0) else { return Ok(()) };
        self.launch(chunk, block, gradients)?;
        monitor(pairs)
    }

    fn end_chunk(&mut self) -> Result<()> {
        let wanted = self.chunk.take().zip(self.gradients.q.as_ref());
        wanted.map_or(Ok(()), |(chunk, grad_q)| chunk.round_into(&self.pass, grad_q))
    }

    fn finish(&mut self) -> Result<()> {
        let sums = RowGradients::new(&self.pass.params, &self.gradients, || self.read_terms())?;
        sums.write_sinks(&mut self.gradients);
        let Some((sums, result)) = sums.flat_bias.zip(self.gradients.bias.as_mut()) else {
            return Ok(());
        };
        let (cuda, len) = (self.pass.cuda, size_of_val(&sums[..]));
        cuda.copy(result, &cuda.table(&sums)?, Segment { from: 0, to: 0, len })
    }
}
