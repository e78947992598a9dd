//! A small job for one variant of the kernels. It is causal and ragged on both axes, and it has whole
//! tiles, partial ones, and more of them than there are buffers.

use comm_core::ElementType;
use half::{bf16, f16};

use super::{
    super::{Cuda, CudaBuffer},
    variant::Hopper,
};
use crate::{
    device::{
        Device, Geometry, Goal, HeadRows, Kernel, KernelGradients, KvBlock, KvGradients, KvRows,
        Outputs, Params, ScoreTables, Strided, Upstream,
    },
    error::Result,
    spec::{Dimensions, Interval, Kv, Mask, Packed, Precision, RangeTable, Sequence, Softmax, mix},
};

const KV_HEADS: usize = 2;
/// About so many folded rows see up to so many keys.
const ROWS: usize = 150;
const KEYS: usize = 300;
/// It is of the size of the scores, so that it bends them.
const SOFTCAP: f32 = 2.0;

type Array = Strided<CudaBuffer>;

pub(super) struct Trial {
    precision: Precision,
    dims: Dimensions,
    scores: ScoreTables,
    ranges: RangeTable<Packed>,
    q: Array,
    kv: Kv<Array>,
    /// Without it there is no backward pass.
    grad_out: Option<Array>,
}

/// One result of a trial.
pub(super) struct Outcome {
    pub(super) name: &'static str,
    pub(super) values: Vec<f32>,
    /// How far two kernels that are right may differ, as a share of the largest value.
    pub(super) tolerance: f32,
}

/// Evenly spread from -2 to 2.
fn random(cuda: &Cuda, precision: Precision, shape: [usize; 4], seed: u64) -> Result<Array> {
    let element = |number: usize| {
        let value = (mix(seed, number as u64) >> 48) as f32 / 16384.0 - 2.0;
        match precision {
            Precision::F16 => f16::from_f32(value).to_bits(),
            _ => bf16::from_f32(value).to_bits(),
        }
    };
    let elements: Vec<_> = (0..shape.iter().product()).map(element).collect();
    Ok(Strided::new(cuda.table(&elements)?, precision.element(), shape))
}

fn zeros(cuda: &Cuda, dtype: ElementType, shape: [usize; 4]) -> Result<Array> {
    Ok(Strided::new(cuda.zeros(&shape, dtype.size())?, dtype, shape))
}

fn read(cuda: &Cuda, Strided { memory, geometry }: &Array) -> Result<Vec<f32>> {
    use bytemuck::pod_collect_to_vec as cast;
    let bytes = &cuda.download(memory)?[..Geometry::bytes(geometry)?];
    Ok(match geometry.dtype {
        ElementType::F16 => cast(bytes).into_iter().map(f16::to_f32).collect(),
        ElementType::BF16 => cast(bytes).into_iter().map(bf16::to_f32).collect(),
        _ => cast(bytes),
    })
}

impl Trial {
    pub(super) fn new(cuda: &Cuda, hopper: Hopper, trains: bool) -> Result<Self> {
        let Hopper { precision, head_dim, group, has_softcap, .. } = hopper;
        let queries = ROWS.div_ceil(group);
        let (of_q, of_kv) =
            ([1, KV_HEADS * group, queries, head_dim], [1, KV_HEADS, KEYS, head_dim]);
        let sequence = Sequence::new(KEYS).queries(queries).causal();
        let mask = Mask::new(&sequence)?;
        let (mut reader, mut ranges) = (mask.reader(0), RangeTable::new(queries)?);
        for query in 0..queries {
            ranges.push(reader.seen(query), |keys| Interval::new(keys.start(), keys.end()))?;
        }
        let scores = ScoreTables {
            scale: (head_dim as f32).sqrt().recip(),
            softcap: has_softcap.then_some(SOFTCAP),
            alibi: None,
            sinks: None,
            dropout: None,
            exact_maxima: false,
        };
        Ok(Self {
            precision,
            dims: Dimensions::new(of_q, of_kv, of_kv)?,
            scores,
            ranges,
            q: random(cuda, precision, of_q, 1)?,
            kv: Kv { k: 2, v: 3 }.try_map(|seed| random(cuda, precision, of_kv, seed))?,
            grad_out: trains.then(|| random(cuda, precision, of_q, 4)).transpose()?,
        })
    }

    fn params(&self) -> Params<'_, CudaBuffer> {
        let Self { precision, dims, ref scores, ref q, .. } = *self;
        Params {
            dims,
            precision,
            q: q.view(),
            scores,
            bias: None,
            visible: None,
            is_cached: false,
            quantization: None,
            cuts: &[],
        }
    }

    /// Takes a kernel through the one block.
    fn sweep(
        &self,
        mut kernel: Box<dyn Kernel<CudaBuffer> + '_>,
        gradients: KvGradients<CudaBuffer>,
    ) -> Result<()> {
        let stride = self.dims.head_dim;
        let head = |head: usize| HeadRows {
            rows: head * KEYS..(head + 1) * KEYS,
            starts: Kv { k: head * KEYS * stride, v: head * KEYS * stride },
            ranges: &self.ranges,
            pages: Default::default(),
            positions: &[],
        };
        let arrays = self.kv.as_ref().map(|array| KvRows { memory: &array.memory, stride });
        let block = KvBlock { arrays, heads: (0..KV_HEADS).map(head).collect(), last: true };
        kernel.begin_chunk(0..KV_HEADS)?;
        kernel.update(&block, gradients, &|_| Ok(()))?;
        kernel.end_chunk()?;
        kernel.finish()
    }

    /// On whichever kernels the settings of `cuda` choose.
    pub(super) fn run(&self, cuda: &Cuda) -> Result<Vec<Outcome>> {
        let (dtype, shape) = (self.precision.element(), self.q.shape());
        let floats = |columns| zeros(cuda, ElementType::F32, self.dims.per_query(columns));
        let (mut out, mut lse) = (zeros(cuda, dtype, shape)?, floats(1)?);
        let (mut softmax, mut unrounded) = (floats(Softmax::COLUMNS)?, floats(shape[3])?);
        let outputs = Outputs {
            softmax: Some(softmax.view_mut()),
            unrounded: Some(unrounded.view_mut()),
            ..Outputs::new(out.view_mut(), lse.view_mut())
        };
        // For any other goal, so few queries might go to the general kernel.
        self.sweep(cuda.forward(self.params(), Goal::Training, outputs)?, Kv::default())?;

        // Two units in the last place, of the weights and of what is stored in their dtype.
        let rounded = if dtype == ElementType::F16 { 2f32.powi(-9) } else { 2f32.powi(-6) };
        let outcome = |name, array: &Array, tolerance| {
            read(cuda, array).map(|values| Outcome { name, values, tolerance })
        };
        let mut outcomes = vec![outcome("out", &out, rounded)?, outcome("lse", &lse, 1e-4)?];
        let Some(grad_out) = &self.grad_out else { return Ok(outcomes) };

        let (grad_lse, mut grad_q) = (floats(1)?, zeros(cuda, dtype, shape)?);
        let mut sums = self.kv.as_ref().try_map(|it| zeros(cuda, ElementType::F32, it.shape()))?;
        let upstream = Upstream {
            softmax: softmax.view(),
            out: unrounded.view(),
            grad_out: grad_out.view(),
            grad_lse: grad_lse.view(),
        };
        let gradients = KernelGradients { q: Some(grad_q.view_mut()), sinks: None, bias: None };
        let kernel = cuda.backward(self.params(), upstream, gradients)?;
        self.sweep(kernel, sums.as_mut().map(|sums| Some(&mut sums.memory)))?;
        for (name, array) in [("grad_q", &grad_q), ("grad_k", &sums.k), ("grad_v", &sums.v)] {
            outcomes.push(outcome(name, array, rounded)?);
        }
        Ok(outcomes)
    }
}
