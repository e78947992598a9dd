//! The one custom operation: puts a value that is already computed into Burn's graph.

use std::{fmt, sync::Arc};

#[cfg(any(feature = "cuda", feature = "wgpu"))]
use burn::backend::Cube;
use burn::backend::{
    Autodiff, Backend, BackendTensor, Dispatch, DispatchKindConversion, DispatchTensor, Flex,
    autodiff::{
        checkpoint::{base::Checkpointer, strategy::CheckpointStrategy},
        grads::Gradients,
        ops::{Backward, Ops, OpsKind},
    },
    backend_extension,
    tensor::FloatTensor,
};
use burn::tensor::Tensor;

pub(super) const PARENTS: usize = 5;

/// From the gradient of a value to those of its parents. It must give one for each that is tracked.
#[derive(Clone)]
pub(super) struct Rule(
    Arc<dyn Fn(DispatchTensor) -> [Option<DispatchTensor>; PARENTS] + Send + Sync>,
);

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Rule")
    }
}

#[backend_extension(Flex, Cube: cfg(any(feature = "cuda", feature = "wgpu")), Autodiff)]
trait Graft: Backend {
    fn graft(
        value: FloatTensor<Self>,
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        e: FloatTensor<Self>,
        rule: Rule,
    ) -> FloatTensor<Self> {
        drop((a, b, c, d, e, rule));
        value
    }
}

impl Graft for Flex {}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
impl Graft for Cube {}

impl<B: Backend, C: CheckpointStrategy> Graft for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn graft(
        value: FloatTensor<Self>,
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        e: FloatTensor<Self>,
        rule: Rule,
    ) -> FloatTensor<Self> {
        // Compute-bound: checkpointing must never run a collective again on one rank alone.
        match Node
            .prepare::<C>([a, b, c, d, e].map(|parent| parent.node()))
            .compute_bound()
            .stateful()
        {
            OpsKind::Tracked(node) => node.finish(rule, value.into_primitive()),
            OpsKind::UnTracked(node) => node.finish(value.into_primitive()),
        }
    }
}

#[derive(Debug)]
struct Node;

impl<B: Backend> Backward<B, PARENTS> for Node
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = Rule;

    fn backward(self, ops: Ops<Rule, PARENTS>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradient = BackendTensor::<B>::Float(grads.consume::<B>(&ops.node));
        let gradients = (ops.state.0)(DispatchTensor::from_backend(gradient));
        for (parent, gradient) in ops.parents.into_iter().zip(gradients) {
            if let (Some(parent), Some(Ok(gradient))) =
                (parent, gradient.map(DispatchTensor::try_into_backend))
            {
                grads.register::<B>(parent.id, gradient.float());
            }
        }
    }
}

/// `value`, as a tensor that was computed from `parents`. If none of them uses autodiff, nor does it.
pub(super) fn graft<const D: usize>(
    value: DispatchTensor,
    parents: [Option<DispatchTensor>; PARENTS],
    rule: impl Fn(DispatchTensor) -> [Option<DispatchTensor>; PARENTS] + Send + Sync + 'static,
) -> Tensor<D> {
    let [a, b, c, d, e] = parents.map(|parent| parent.unwrap_or_else(|| value.clone()));
    Tensor::from_dispatch(Dispatch::graft(value, a, b, c, d, e, Rule(Arc::new(rule))))
}
