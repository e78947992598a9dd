//! The one custom operation: puts a value that is already computed into Burn's graph.

use std::{fmt, sync::Arc};

use burn::{
    backend::{
        Autodiff, Backend, Dispatch, Flex,
        autodiff::{
            checkpoint::{base::Checkpointer, strategy::CheckpointStrategy},
            grads::Gradients,
            ops::{Backward, Ops, OpsKind},
        },
        backend_extension,
        flex::FlexTensor,
        tensor::FloatTensor,
    },
    tensor::Tensor,
};

pub(super) const PARENTS: usize = 5;

/// From the gradient of a value to those of its parents. It must give one for each that is tracked.
#[derive(Clone)]
pub(super) struct Rule(Arc<dyn Fn(FlexTensor) -> [Option<FlexTensor>; PARENTS] + Send + Sync>);

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Rule")
    }
}

#[backend_extension(Flex, Autodiff)]
trait Graft: Backend {
    fn graft(
        value: FloatTensor<Self>,
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        e: FloatTensor<Self>,
        rule: Rule,
    ) -> FloatTensor<Self>;
}

impl Graft for Flex {
    fn graft(
        value: FlexTensor,
        _: FlexTensor,
        _: FlexTensor,
        _: FlexTensor,
        _: FlexTensor,
        _: FlexTensor,
        _: Rule,
    ) -> FlexTensor {
        value
    }
}

impl<C: CheckpointStrategy> Graft for Autodiff<Flex, C> {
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

impl Backward<Flex, PARENTS> for Node {
    type State = Rule;

    fn backward(self, ops: Ops<Rule, PARENTS>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradients = (ops.state.0)(grads.consume::<Flex>(&ops.node));
        for (parent, gradient) in ops.parents.into_iter().zip(gradients) {
            if let (Some(parent), Some(gradient)) = (parent, gradient) {
                grads.register::<Flex>(parent.id, gradient);
            }
        }
    }
}

/// `value`, as a tensor that was computed from `parents`. If none of them uses autodiff, nor does it.
pub(super) fn graft<const D: usize>(
    value: FlexTensor,
    parents: [Option<FloatTensor<Dispatch>>; PARENTS],
    rule: impl Fn(FlexTensor) -> [Option<FlexTensor>; PARENTS] + Send + Sync + 'static,
) -> Tensor<D> {
    let value = Tensor::<D>::from_primitive::<Flex>(value).into_dispatch();
    let [a, b, c, d, e] = parents.map(|parent| parent.unwrap_or_else(|| value.clone()));
    Tensor::from_dispatch(Dispatch::graft(value, a, b, c, d, e, Rule(Arc::new(rule))))
}
