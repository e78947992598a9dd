//! A job that the engine computes.

use std::collections::BTreeMap;

use ring_attention_engine::{Attention, Backward, Forward, Inputs, Saved, ScoreOptions, Wanted};

use super::{
    resident::{Format, Resident, Transfer},
    results::{Computed, Job, Ran, Results},
};
use crate::{
    array::{Array, Scalar},
    device::Processor,
    failure::Result,
    order::Order,
    problem::{Operand, Positions, Problem, Source},
};

/// Reads this rank's rows of every operand, and puts them on the processor.
pub(crate) fn load<'a>(
    problem: &'a Problem,
    source: &dyn Source,
    attention: &'a Attention,
    processor: &Processor,
) -> Result<Box<dyn Job<'a> + 'a>> {
    Ok(match processor {
        Processor::Cpu => {
            Box::new(EngineJob::load(problem, source, attention, attention.rank().cpu())?)
        }
        #[cfg(feature = "wgpu")]
        Processor::Wgpu { gpu, .. } => Box::new(EngineJob::load(problem, source, attention, gpu)?),
        #[cfg(feature = "cuda-kernels")]
        Processor::Cuda(cuda) => Box::new(EngineJob::load(problem, source, attention, cuda)?),
    })
}

struct EngineJob<'a, D: Transfer> {
    problem: &'a Problem,
    attention: &'a Attention,
    device: D,
    /// It holds the sinks and the ALiBi slopes, which the engine takes in host memory.
    scores: ScoreOptions,
    /// All the other operands.
    operands: BTreeMap<Operand, Resident<D>>,
}

struct Gradients<D: Transfer> {
    arrays: BTreeMap<Operand, Resident<D>>,
    sinks: Option<Vec<f32>>,
}

impl<'a, D: Transfer> EngineJob<'a, D> {
    fn load(
        problem: &'a Problem,
        source: &dyn Source,
        attention: &'a Attention,
        device: &D,
    ) -> Result<Self> {
        let mut scores = ScoreOptions::default();
        scores.scale = problem.flags.scale;
        scores.softcap = problem.flags.softcap;
        scores.dropout = problem.flags.dropout;
        scores.max_logits = problem.max_logits;
        scores.seed = Some(problem.flags.seed);

        let (positions, mut operands) = (Positions::new(attention), BTreeMap::new());
        for &operand in problem.operands.keys() {
            let array = source.rows(operand, &positions.all_rows(problem, operand))?;
            let floats = || Some(array.all_values().map(|value| value as f32).collect());
            match operand {
                Operand::Sinks => scores.sinks = floats(),
                Operand::AlibiSlopes => scores.alibi_slopes = floats(),
                _ => drop(operands.insert(operand, Resident::upload(device, array)?)),
            }
        }
        Ok(Self { problem, attention, device: device.clone(), scores, operands })
    }

    fn inputs(&self) -> Inputs<&Resident<D>> {
        let [q, k, v] = [Operand::Q, Operand::K, Operand::V].map(|name| &self.operands[&name]);
        let mut inputs = Inputs::new(q, k, v);
        inputs.bias = self.operands.get(&Operand::Bias);
        inputs.visible = self.operands.get(&Operand::Visible);
        inputs
    }

    fn wanted(&self) -> Wanted {
        if !self.problem.has(Operand::GradOut) {
            return Wanted::NONE;
        }
        let mut wanted = Wanted::QKV;
        wanted.sinks = self.problem.has(Operand::Sinks);
        wanted.bias = self.problem.has(Operand::Bias);
        wanted
    }

    fn backward(&self, saved: &Saved<D::Buffer>, out: &Resident<D>) -> Result<Gradients<D>> {
        let mut arrays = BTreeMap::new();
        for operand in self.problem.differentiated() {
            let Some(Resident { format, .. }) = self.operands.get(&operand) else { continue };
            // The engine sums the gradient of a bias in f32, whatever the dtype of the bias.
            let dtype = if operand == Operand::Bias { Scalar::F32 } else { format.dtype };
            arrays.insert(operand, Resident::reserve(&self.device, Format { dtype, ..*format })?);
        }
        let mut sinks = self.scores.sinks.as_ref().map(|sinks| vec![0.0; sinks.len()]);

        let grad_out = self.operands[&Operand::GradOut].view();
        let mut backward = Backward::new(&self.device, saved, grad_out);
        backward.inputs = Some(self.inputs().map(Resident::view));
        backward.out = saved.needs_out().then(|| out.view());
        backward.grad_lse = self.operands.get(&Operand::GradLse).map(Resident::view);
        backward.gradients.sinks = sinks.as_deref_mut();
        for (operand, array) in &mut arrays {
            let place = match operand {
                Operand::Q => &mut backward.gradients.q,
                Operand::K => &mut backward.gradients.k,
                Operand::V => &mut backward.gradients.v,
                _ => &mut backward.gradients.bias,
            };
            *place = Some(array.view_mut());
        }
        self.attention.backward(backward)?;
        Ok(Gradients { arrays, sinks })
    }
}

impl<'a, D: Transfer> Job<'a> for EngineJob<'a, D> {
    fn compute(&self) -> Result<Computed<'a>> {
        let (problem, device, inputs) = (self.problem, self.device.clone(), self.inputs());
        let [batch, heads, queries, _] = inputs.q.format.shape;
        let out =
            Format { shape: [batch, heads, queries, problem.dims.value_dim], ..inputs.q.format };
        let lse =
            Format { dtype: Scalar::F32, shape: [batch, heads, queries, 1], order: Order::Bhsd };
        let (mut out, mut lse) =
            (Resident::reserve(&device, out)?, Resident::reserve(&device, lse)?);

        let mut forward =
            Forward::new(&device, inputs.map(Resident::view), out.view_mut(), lse.view_mut());
        forward.scores = self.scores.clone();
        forward.wanted = self.wanted();
        let outcome = self.attention.forward(forward)?;
        let ran = Ran { strategy: outcome.strategy, kernel: outcome.kernel };
        let gradients = outcome.saved.map(|saved| self.backward(&saved, &out)).transpose()?;
        device.finish()?;

        let download = move || {
            let gradients = gradients.map(|gradients| gradients.download(&device, problem));
            Ok(Results {
                gradients: gradients.transpose()?.unwrap_or_default(),
                out: out.download(&device, problem.dtype.computed())?,
                lse: Some(lse.download(&device, Scalar::F32)?),
                max_logits: outcome.max_logits,
                weights: matches!(ran.kernel, "amx" | "avx512-bf16" | "cmma" | "mma" | "wgmma")
                    .then_some(problem.dtype),
            })
        };
        Ok(Computed { ran, download: Box::new(download) })
    }
}

impl<D: Transfer> Gradients<D> {
    fn download(self, device: &D, problem: &Problem) -> Result<BTreeMap<Operand, Array>> {
        let mut all = BTreeMap::new();
        for (operand, array) in self.arrays {
            all.insert(operand, array.download(device, problem.computed(operand))?);
        }
        if let Some(sinks) = self.sinks {
            let (bytes, shape) = (bytemuck::cast_slice(&sinks), problem.full_shape(Operand::Sinks));
            all.insert(Operand::Sinks, Array::copy_of(bytes, Scalar::F32, shape, Order::Bhsd)?);
        }
        Ok(all)
    }
}
