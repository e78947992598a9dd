//! Our operations on Burn's graph: one puts a value that is already computed into it, and one reads a node.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

#[cfg(any(feature = "cuda", feature = "wgpu"))]
use burn::backend::Cube;
use burn::backend::{
    Autodiff, AutodiffBackend, Backend, BackendTensor, Dispatch, DispatchKindConversion,
    DispatchTensor, Flex,
    autodiff::{
        NodeId,
        checkpoint::{
            base::Checkpointer,
            retro_forward::RetroForward,
            state::BackwardStates,
            strategy::{BalancedCheckpointing, CheckpointStrategy},
        },
        grads::Gradients,
        ops::{Backward, Ops, OpsKind},
    },
    backend_extension,
    flex::FlexTensor,
    ops::FloatTensorOps,
    tensor::FloatTensor,
};
use burn::tensor::Tensor;

use super::probes::Visit;

pub(super) const PARENTS: usize = 5;

/// A node's parents, or their gradients.
pub(super) type Parents = [Option<DispatchTensor>; PARENTS];

/// Just a first one.
pub(super) fn only(first: Option<DispatchTensor>) -> Parents {
    [first, None, None, None, None]
}

/// From the gradient of a value to those of its parents. It must give one for each that is tracked.
#[derive(Clone)]
pub(super) struct Rule(Arc<dyn Fn(DispatchTensor) -> Parents + Send + Sync>);

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Rule")
    }
}

#[backend_extension(Flex, Cube: cfg(any(feature = "cuda", feature = "wgpu")), Autodiff)]
trait Graft: Backend {
    #[allow(clippy::too_many_arguments)]
    fn graft(
        value: FloatTensor<Self>,
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        e: FloatTensor<Self>,
        rule: Rule,
        witness: Option<FlexTensor>,
    ) -> FloatTensor<Self> {
        drop((a, b, c, d, e, rule, witness));
        value
    }

    /// Gives `value` back, and puts its node into words.
    fn describe(value: FloatTensor<Self>, words: Arc<OnceLock<String>>) -> FloatTensor<Self> {
        drop(words);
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
        witness: Option<FlexTensor>,
    ) -> FloatTensor<Self> {
        let node = Node.prepare::<BalancedCheckpointing>([a, b, c, d, e].map(|x| x.node()));
        let node = match witness {
            // Only a node that claims that it can be computed again sets tensors by.
            Some(witness) => {
                let leaf = Autodiff::<Flex>::from_inner(witness);
                let leaf = Autodiff::<Flex>::float_set_require_grad(leaf, true);
                node.memory_bound().retro_forward(Unread).parents([&leaf])
            }
            // Checkpointing must never run a collective again on one rank alone.
            None => node.compute_bound(),
        };
        match node.stateful() {
            OpsKind::Tracked(node) => node.finish(rule, value.into_primitive()),
            OpsKind::UnTracked(node) => node.finish(value.into_primitive()),
        }
    }

    fn describe(value: FloatTensor<Self>, words: Arc<OnceLock<String>>) -> FloatTensor<Self> {
        words.get_or_init(|| format!("{:?}", value.node()));
        value
    }
}

/// How to compute again a value that no gradient reads.
#[derive(Debug)]
struct Unread;

impl RetroForward for Unread {
    fn forward(&self, _: &mut BackwardStates, _: NodeId) {}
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
///
/// With a `visit`, checkpointing cannot restore the value, so no gradient may depend on that.
pub(super) fn graft<const D: usize>(
    value: DispatchTensor,
    parents: Parents,
    visit: Option<&Visit>,
    rule: impl Fn(DispatchTensor) -> Parents + Send + Sync + 'static,
) -> Tensor<D> {
    let [a, b, c, d, e] = parents.map(|parent| parent.unwrap_or_else(|| value.clone()));
    let (rule, witness) = (Rule(Arc::new(rule)), visit.map(Visit::witness));
    Tensor::from_dispatch(Dispatch::graft(value, a, b, c, d, e, rule, witness))
}

/// The operations on the longest path to `tensor`, or 0 if it needs no gradient. Burn keeps that count
/// in each node, and shows it only in the node's `Debug` text.
pub(super) fn depth(tensor: &Tensor<1>) -> u64 {
    let words = Arc::<OnceLock<String>>::default();
    drop(Dispatch::describe(tensor.clone().into_dispatch(), words.clone()));
    let read = |words: &String| words.split_once("order: ")?.1.split_once(',')?.0.parse().ok();
    if tensor.is_tracked() { words.get().and_then(read).unwrap_or(1) } else { 0 }
}
