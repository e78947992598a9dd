//! One rank's tensors, and the library calls that `run` and `bench` make on them.

use std::collections::BTreeMap;

use burn::{
    backend::DTypeUsage,
    tensor::{DType, Device, Tensor},
};
use ring_attention::{Attention, RingAttention, Scores, Strategy};

use crate::{
    array::{Array, Scalar},
    failure::Result,
    problem::{Operand, Positions, Problem, Selection, Source},
    ranks,
};

pub(crate) struct Job<'a> {
    attention: &'a Attention,
    /// The options that need no gradient.
    scores: Scores,
    floats: BTreeMap<Operand, Tensor<4>>,
    /// Computes the output from q, k and v, in place of the library.
    baseline: Option<&'a Baseline<'a>>,
    device: &'a Device,
}

pub(crate) type Baseline<'a> = dyn Fn([Tensor<4>; 3]) -> Tensor<4> + 'a;

pub(crate) struct Computed {
    out: Tensor<4>,
    /// A baseline has none.
    lse: Option<Tensor<3>>,
    pub(crate) ran: Ran,
    gradients: BTreeMap<Operand, Tensor<4>>,
}

/// What a call used.
#[derive(Clone, Copy)]
pub(crate) struct Ran {
    pub(crate) strategy: Strategy,
    pub(crate) kernel: &'static str,
}

/// One rank's part of each result.
pub(crate) struct Results {
    pub(crate) out: Array,
    pub(crate) lse: Option<Array>,
    pub(crate) gradients: BTreeMap<Operand, Array>,
    /// What the kernel rounded its weights to, if to less than f32.
    pub(crate) weights: Option<Scalar>,
}

impl Results {
    /// Each with its name, and the operand that it is laid out like.
    pub(crate) fn named(&self) -> impl Iterator<Item = (String, Operand, &Array)> {
        let lse = self.lse.iter().map(|lse| ("lse".into(), Operand::GradLse, lse));
        let gradients = self.gradients.iter();
        let gradients = gradients.map(|(&of, array)| (format!("grad_{}", of.name()), of, array));
        [("out".into(), Operand::GradOut, &self.out)].into_iter().chain(lse).chain(gradients)
    }
}

impl<'a> Job<'a> {
    pub(crate) fn load(
        problem: &Problem,
        source: &impl Source,
        (attention, device): (&'a Attention, &'a Device),
        baseline: Option<&'a Baseline<'a>>,
    ) -> Result<Self> {
        let flags = &problem.flags;
        let mut scores = Scores::new().dropout(flags.dropout).seed(flags.seed);
        scores = flags.scale.into_iter().fold(scores, Scores::scale);
        scores = flags.softcap.into_iter().fold(scores, Scores::softcap);

        let positions = Positions::new(attention);
        let mut floats = BTreeMap::new();
        for (&operand, spec) in &problem.operands {
            let tokens = positions.of(problem, operand);
            let rows = Selection { entries: 0..spec.shape[0], heads: 0..spec.shape[1], tokens };
            let array = source.rows(operand, &rows)?;
            match operand {
                Operand::Visible => scores = scores.visible(array.into_mask(device)),
                Operand::AlibiSlopes => {
                    scores = scores
                        .alibi(array.all_values().map(|slope| slope as f32).collect::<Vec<_>>());
                }
                _ => {
                    // The library's kernels only load and store a dtype. Burn's compute in it.
                    let for_burn = baseline.is_some() || operand == Operand::GradOut;
                    let usage = if for_burn { DTypeUsage::Arithmetic } else { DTypeUsage::Storage };
                    floats.insert(operand, array.into_tensor(device, usage)?);
                }
            }
        }
        Ok(Self { attention, scores, floats, baseline, device })
    }

    /// The forward pass, and the backward pass if there is a `grad_out`, to their end.
    pub(crate) fn compute(&self, ring: &RingAttention) -> Result<Computed> {
        let computed = self.start(ring)?;
        ranks::device::finish(self.device)?;
        Ok(computed)
    }

    fn start(&self, ring: &RingAttention) -> Result<Computed> {
        let mut inputs = self.floats.clone();
        let (of_out, of_lse) = (inputs.remove(&Operand::GradOut), inputs.remove(&Operand::GradLse));
        if of_out.is_some() {
            inputs.values_mut().for_each(|input| *input = input.clone().autodiff().require_grad());
        }
        let input = |operand| inputs.get(&operand).cloned();
        let mut scores = input(Operand::Bias).into_iter().fold(self.scores.clone(), Scores::bias);
        scores = input(Operand::Sinks)
            .map(|sinks| sinks.flatten(0, 3))
            .into_iter()
            .fold(scores, Scores::sinks);
        let [q, k, v] =
            [Operand::Q, Operand::K, Operand::V].map(|operand| inputs[&operand].clone());
        let (out, lse, ran) = match self.baseline {
            Some(attend) => {
                (attend([q, k, v]), None, Ran { strategy: Strategy::Ring, kernel: "burn" })
            }
            None => {
                let output = self.attention.forward_with(q, k, v, &scores)?;
                (
                    output.out,
                    Some(output.lse),
                    Ran { strategy: output.strategy, kernel: output.kernel },
                )
            }
        };
        let Some(of_out) = of_out else {
            return Ok(Computed { out, lse, ran, gradients: BTreeMap::new() });
        };

        // A loss whose gradients by out and by lse are the given ones. Its value does not matter.
        let mut loss = (out.clone().cast(of_out.dtype()) * of_out).sum().cast(DType::F32);
        if let (Some(lse), Some(of_lse)) = (&lse, of_lse) {
            loss = loss + (lse.clone() * of_lse.squeeze_dim(3)).sum();
        }
        let mut all = ring.backward(&loss)?;
        let gradient =
            |(operand, input): (_, Tensor<4>)| Some((operand, input.grad_remove(&mut all)?));
        Ok(Computed { out, lse, ran, gradients: inputs.into_iter().filter_map(gradient).collect() })
    }
}

impl Computed {
    pub(crate) fn into_results(self, problem: &Problem) -> Result<Results> {
        let array = |(operand, tensor)| {
            Ok((operand, Array::from_tensor(tensor, problem.computed(operand))?))
        };
        Ok(Results {
            out: Array::from_tensor(self.out, problem.dtype.computed())?,
            lse: self.lse.map(|lse| Array::from_tensor(lse, Scalar::F32)).transpose()?,
            gradients: self.gradients.into_iter().map(array).collect::<Result<_>>()?,
            weights: (self.ran.kernel == "cmma").then_some(problem.dtype),
        })
    }
}
