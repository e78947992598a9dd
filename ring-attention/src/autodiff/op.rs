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

pub(super) const PARENTS: usize = 5;

/// A node's parents, or their gradients.
pub(super) type Parents = [Option<DispatchTensor>; PARENTS];

/// Just a first one.
pub(super) fn only(first: Option<DispatchTensor>) -> Parents {
    [first, None, None, None, None]
}

/// From the gradient of a value to those of its parents. It must give one for each that is tracked.
#[derive(Clone)]
pub(super) struct BackwardFn(Arc<dyn Fn(DispatchTensor) -> Parents + Send + Sync>);

impl fmt::Debug for BackwardFn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BackwardFn")
    }
}

#[backend_extension(Flex, Cube: cfg(any(feature = "cuda", feature = "wgpu")), Autodiff)]
trait CustomOps: Backend {
    #[allow(clippy::too_many_arguments)]
    fn custom_op(
        value: FloatTensor<Self>,
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        e: FloatTensor<Self>,
        backward: BackwardFn,
        witness: Option<FlexTensor>,
    ) -> FloatTensor<Self> {
        drop((a, b, c, d, e, backward, witness));
        value
    }

    /// Gives `value` back, and writes its node as text.
    fn describe(value: FloatTensor<Self>, text: Arc<OnceLock<String>>) -> FloatTensor<Self> {
        drop(text);
        value
    }
}

impl CustomOps for Flex {}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
impl CustomOps for Cube {}

impl<B: Backend, C: CheckpointStrategy> CustomOps for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn custom_op(
        value: FloatTensor<Self>,
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        e: FloatTensor<Self>,
        backward: BackwardFn,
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
            OpsKind::Tracked(node) => node.finish(backward, value.into_primitive()),
            OpsKind::UnTracked(node) => node.finish(value.into_primitive()),
        }
    }

    fn describe(value: FloatTensor<Self>, text: Arc<OnceLock<String>>) -> FloatTensor<Self> {
        text.get_or_init(|| format!("{:?}", value.node()));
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
    type State = BackwardFn;

    fn backward(self, ops: Ops<BackwardFn, PARENTS>, grads: &mut Gradients, _: &mut Checkpointer) {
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
/// A `witness` is dropped when a backward pass reaches the node. With one, checkpointing cannot restore the value, so no gradient may depend on that.
pub(super) fn custom_op(
    value: DispatchTensor,
    parents: Parents,
    witness: Option<FlexTensor>,
    backward: impl Fn(DispatchTensor) -> Parents + Send + Sync + 'static,
) -> DispatchTensor {
    let [a, b, c, d, e] = parents.map(|parent| parent.unwrap_or_else(|| value.clone()));
    let backward = BackwardFn(Arc::new(backward));
    Dispatch::custom_op(value, a, b, c, d, e, backward, witness)
}

/// The operations on the longest path to `tensor`, or 0 if it needs no gradient. Burn keeps that count
/// in each node, and shows it only in the node's `Debug` text.
pub(super) fn depth(tensor: &Tensor<1>) -> u64 {
    let text = Arc::<OnceLock<String>>::default();
    drop(Dispatch::describe(tensor.clone().into_dispatch(), text.clone()));
    let read = |text: &String| text.split_once("order: ")?.1.split_once(',')?.0.parse().ok();
    if tensor.is_tracked() { text.get().and_then(read).unwrap_or(1) } else { 0 }
}
