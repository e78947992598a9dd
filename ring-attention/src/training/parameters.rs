//! Keeping a module's parameters the same on every rank.

use std::{any::Any, collections::HashMap};

use burn::{
    module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId},
    tensor::{Gradients, Tensor, TensorData},
};
use comm_core::{Collectives, CommError, Group};
use ring_attention_engine::{Result, support::fingerprint};

use super::gradients;
use crate::{device::read, ring::RingAttention};

/// Each parameter's shape and dtype, and whether it needs gradients.
#[derive(Default)]
struct Outline(Vec<(Vec<usize>, &'static str, bool)>);

impl ModuleVisitor for Outline {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.push((param.dims().to_vec(), param.dtype().name(), param.is_require_grad()));
    }
}

/// A module as text, for the ranks to compare.
pub(super) fn describe(module: &impl Module) -> String {
    let mut outline = Outline::default();
    module.visit(&mut outline);
    format!("a module of {} parameters with shapes {}", outline.0.len(), fingerprint(&outline.0))
}

impl RingAttention {
    /// A copy of `module` for this rank alone, with the float parameters of rank 0. It is collective.
    ///
    /// Start every rank's training with it. Processes would otherwise draw different random weights.
    /// And ranks that are threads must not share a parameter, as clones of a module do: Burn locks a
    /// graph for the whole of its backward pass, so attention refuses them.
    pub fn replicate<M: Module>(&self, module: &M) -> Result<M> {
        let _guard = self.job.guard();
        let module = module.clone();
        self.job.collective(Ok(format!("a copy of {}", describe(&module))), |_, group| {
            let mut mapper = Replicate { group, made: HashMap::new(), outcome: Ok(()) };
            let copy = module.map(&mut mapper);
            mapper.outcome.map(|()| copy)
        })
    }

    /// Replaces the gradient of each of `module`'s parameters by its sum over the ranks of all replicas, with the same
    /// bits on each. It is collective. Call it between the backward pass and the optimiser's step.
    pub fn sum_gradients<M: Module>(&self, module: &M, gradients: &mut Gradients) -> Result<()> {
        let _guard = self.job.guard();
        self.job.collective(
            Ok(format!("a sum of the gradients of {}", describe(module))),
            |_, group| gradients::sum(group, module, gradients),
        )
    }
}

struct Replicate<'a> {
    group: &'a Group,
    /// So that a parameter that is used twice stays one.
    made: HashMap<ParamId, Box<dyn Any>>,
    outcome: Result<()>,
}

impl Replicate<'_> {
    fn copy<const D: usize>(&self, tensor: &Tensor<D>) -> Result<Tensor<D>> {
        let (bytes, shape, dtype) = read(tensor.clone())?.into_parts();
        let data =
            TensorData::try_from_bytes_vec(self.group.broadcast(bytes.to_vec(), 0)?, shape, dtype);
        let data = data.map_err(|error| CommError::Serialization(error.to_string()))?;
        let copy = Tensor::from_data(data, (&tensor.device(), dtype));
        Ok(if tensor.is_require_grad() { copy.require_grad() } else { copy })
    }
}

impl ModuleMapper for Replicate<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        param.map(|tensor| {
            if let Some(made) = self.made.get(&id).and_then(|made| made.downcast_ref::<Tensor<D>>())
            {
                return made.clone();
            }
            match self.outcome.clone().and_then(|()| self.copy(&tensor)) {
                Ok(copy) => {
                    self.made.insert(id, Box::new(copy.clone()));
                    copy
                }
                Err(error) => {
                    self.outcome = Err(error);
                    tensor
                }
            }
        })
    }
}
