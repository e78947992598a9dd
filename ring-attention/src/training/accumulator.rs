//! One step's gradients, from any number of micro-batches on each replica.

use std::{collections::HashSet, fmt};

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{Bool, DType, Device, Gradients, Tensor},
};
use comm_core::{Collectives, Communicator, Reduction};
use ring_attention_engine::Result;

use super::{gradients::sum_and_scale, loss::mean_loss, parameters::describe};
use crate::ring::RingAttention;

/// Adds up the gradients of micro-batches, so that every token of a step weighs the same, however
/// the tokens fall among micro-batches, ranks and replicas.
///
/// It keeps the sums in f32, or in f64 for such parameters. Only [`finish`](Self::finish) sends them.
#[must_use = "only `finish` gives the gradients"]
pub struct Accumulator<'a, M> {
    ring: &'a RingAttention,
    module: &'a M,
    /// This rank's share of the gradient of the sum of the losses.
    sums: Gradients,
    /// The sum of the replica's losses, and how many there are.
    loss: f64,
    tokens: u64,
}

/// A whole step, over all micro-batches and replicas. It is the same on every rank.
#[non_exhaustive]
pub struct Accumulated {
    /// Those of the mean loss, for the optimiser.
    pub gradients: Gradients,
    /// The mean loss, or 0 if no token counted.
    pub mean: f64,
    /// How many tokens counted.
    pub tokens: u64,
}

impl RingAttention {
    /// Starts a step that is made of micro-batches.
    pub fn accumulator<'a, M: Module>(&'a self, module: &'a M) -> Accumulator<'a, M> {
        // Only a backward pass makes a `Gradients`.
        let sums = Tensor::<1>::zeros([1], &Device::flex().autodiff()).require_grad().backward();
        Accumulator { ring: self, module, sums, loss: 0.0, tokens: 0 }
    }
}

impl<M: Module> Accumulator<'_, M> {
    /// Runs the backward pass of a micro-batch, given this rank's `losses` and which of them count.
    /// It is collective within the replica, so replicas may add different numbers of micro-batches.
    pub fn add<const D: usize>(
        &mut self,
        losses: Tensor<D>,
        counted: Tensor<D, Bool>,
    ) -> Result<()> {
        let _guard = self.ring.job.guard();
        // The pass differentiates the mean, because the gradient of a sum could overflow in f16.
        let loss = mean_loss(&self.ring.engine, losses, counted)?;
        let mut gradients = self.ring.backward(&loss.share)?;
        let (sums, weight) = (&mut self.sums, loss.tokens as f64);
        self.module.visit(&mut Add {
            sums,
            gradients: &mut gradients,
            weight,
            seen: HashSet::new(),
        });
        (self.loss, self.tokens) = (self.loss + loss.mean * weight, self.tokens + loss.tokens);
        Ok(())
    }

    /// Sums the gradients over all ranks and replicas, and divides them by the tokens. It is collective.
    pub fn finish(self) -> Result<Accumulated> {
        let Self { ring, module, sums: mut gradients, loss, tokens } = self;
        let _guard = ring.job.guard();
        ring.job.collective(Ok(format!("the end of a step of {}", describe(module))), |_, group| {
            // All the ranks of a replica have the same totals, so one of them speaks for it.
            let mut totals = if ring.rank() == 0 { [loss, tokens as f64] } else { [0.0; 2] };
            group.all_reduce(&mut totals, Reduction::Sum)?;
            let [loss, tokens] = totals;
            sum_and_scale(group, module, &mut gradients, tokens.max(1.0).recip())?;
            Ok(Accumulated { gradients, mean: loss / tokens.max(1.0), tokens: tokens as u64 })
        })
    }
}

struct Add<'a> {
    sums: &'a mut Gradients,
    gradients: &'a mut Gradients,
    weight: f64,
    seen: HashSet<ParamId>,
}

impl ModuleVisitor for Add<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !param.is_require_grad() || !self.seen.insert(param.id) {
            return;
        }
        let param = param.base();
        let Some(gradient) = param.grad_remove(self.gradients) else { return };
        let wide = if param.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let term = gradient.cast(wide) * self.weight;
        let sum = param.grad_remove(self.sums).into_iter().fold(term, |term, sum| sum + term);
        param.grad_replace(self.sums, sum);
    }
}

impl<M> fmt::Debug for Accumulator<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Accumulator({} tokens on this replica)", self.tokens)
    }
}

impl fmt::Debug for Accumulated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Accumulated(mean {} over {} tokens)", self.mean, self.tokens)
    }
}
