//! One rank's tensors, and the library calls that `run` and `bench` make on them.

use std::collections::BTreeMap;

use burn::tensor::{DType, Tensor};
use ring_attention::{Attention, RingAttention, Scores, Strategy};

use crate::{
    array::{Array, Scalar},
    failure::Result,
    problem::{Operand, Problem, Selection, Source},
};

pub(crate) struct Job<'a> {
    attention: &'a Attention,
    /// The options that need no gradient.
    scores: Scores,
    floats: BTreeMap<Operand, Tensor<4>>,
    /// Computes the output from q, k and v, in place of the library.
    pub(crate) baseline: Option<&'a Baseline<'a>>,
}

pub(crate) type Baseline<'a> = dyn Fn([Tensor<4>; 3]) -> Tensor<4> + 'a;

pub(crate) struct Computed {
    out: Tensor<4>,
    /// The log-sum-exp, and the strategy that ran. A baseline has neither.
    rest: Option<(Tensor<3>, Strategy)>,
    gradients: BTreeMap<Operand, Tensor<4>>,
}

/// One rank's part of each result.
pub(crate) struct Results {
    pub(crate) out: Array,
    pub(crate) lse: Option<Array>,
    pub(crate) gradients: BTreeMap<Operand, Array>,
}

impl<'a> Job<'a> {
    pub(crate) fn load(
        problem: &Problem,
        source: &impl Source,
        attention: &'a Attention,
    ) -> Result<Self> {
        let flags = &problem.flags;
        let mut scores = Scores::new().dropout(flags.dropout).seed(flags.seed);
        scores = flags.scale.into_iter().fold(scores, Scores::scale);
        scores = flags.softcap.into_iter().fold(scores, Scores::softcap);

        let (queries, keys) = (attention.positions(), attention.key_positions());
        let mut floats = BTreeMap::new();
        for (&operand, spec) in &problem.operands {
            let tokens = match operand {
                Operand::K | Operand::V => &keys[..],
                _ if problem.is_whole(operand) => &[0],
                _ => &queries[..],
            };
            let rows = Selection { entries: 0..spec.shape[0], heads: 0..spec.shape[1], tokens };
            let array = source.rows(operand, &rows)?;
            match operand {
                Operand::Visible => scores = scores.visible(array.into_tensor()),
                Operand::AlibiSlopes => {
                    scores = scores
                        .alibi(array.values([0; 3]).map(|slope| slope as f32).collect::<Vec<_>>());
                }
                _ => drop(floats.insert(operand, array.into_tensor())),
            }
        }
        Ok(Self { attention, scores, floats, baseline: None })
    }

    /// The forward pass, and the backward pass if there is a `grad_out`.
    pub(crate) fn compute(&self, ring: &RingAttention) -> Result<Computed> {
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
        let (out, rest) = match self.baseline {
            Some(attend) => (attend([q, k, v]), None),
            None => {
                let output = self.attention.forward_with(q, k, v, &scores)?;
                (output.out, Some((output.lse, output.strategy)))
            }
        };
        let Some(of_out) = of_out else {
            return Ok(Computed { out, rest, gradients: BTreeMap::new() });
        };

        // A loss whose gradients by out and by lse are the given ones. Its value does not matter.
        let mut loss = (out.clone() * of_out).sum().cast(DType::F32);
        if let (Some((lse, _)), Some(of_lse)) = (&rest, of_lse) {
            loss = loss + (lse.clone() * of_lse.squeeze_dim(3)).sum();
        }
        let mut all = ring.backward(&loss)?;
        let gradient =
            |(operand, input): (_, Tensor<4>)| Some((operand, input.grad_remove(&mut all)?));
        Ok(Computed { out, rest, gradients: inputs.into_iter().filter_map(gradient).collect() })
    }
}

impl Computed {
    pub(crate) fn strategy(&self) -> Strategy {
        self.rest.as_ref().map_or(Strategy::Ring, |&(_, strategy)| strategy)
    }

    pub(crate) fn into_results(self, problem: &Problem) -> Results {
        let array =
            |(operand, tensor)| (operand, Array::from_tensor(tensor, problem.computed(operand)));
        Results {
            out: Array::from_tensor(self.out, problem.dtype.computed()),
            lse: self.rest.map(|(lse, _)| Array::from_tensor(lse, Scalar::F32)),
            gradients: self.gradients.into_iter().map(array).collect(),
        }
    }
}
