//! What Burn's graph does not tell: which nodes a backward pass will run, and which are dead.
//!
//! Each is read off a side effect of Burn 0.22. The tests of `graphs.rs` fail if one goes away.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, ThreadId},
};

use burn::{
    backend::flex::{FlexTensor, Layout},
    tensor::{AllocationProperty, Bytes, DType, Tensor},
};
use ring_attention_engine::{Error, Result};

use super::op::{custom_op, depth, only};
use crate::device::detached;

/// When a backward pass took a node on.
///
/// Before its first step, a pass collects the tensors that each of its nodes has set by for gradient
/// checkpointing, and drops those that it will not need, in the order in which it found the nodes.
#[derive(Clone, Default)]
pub(super) struct ReachProbe(Arc<OnceLock<u64>>);

/// Memory that notes when it is freed.
struct Witness(ReachProbe);

impl AsRef<[u8]> for Witness {
    fn as_ref(&self) -> &[u8] {
        &[]
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        static CLOCK: AtomicU64 = AtomicU64::new(0);
        self.0.0.get_or_init(|| CLOCK.fetch_add(1, Relaxed));
    }
}

impl ReachProbe {
    /// A tensor of no elements for the node to set by.
    pub(super) fn witness(&self) -> FlexTensor {
        let memory = bytes::Bytes::from_owner(Witness(self.clone()));
        let memory = Bytes::from_shared(memory, AllocationProperty::Native);
        FlexTensor::new(memory, Layout::contiguous([0].into()), DType::F32)
    }

    pub(super) fn time(&self) -> Option<u64> {
        self.0.get().copied()
    }
}

/// Has Burn free the dead nodes in the graphs of some tensors.
///
/// Burn does that only at the end of a backward pass, and only in that pass's graph. So each graph is
/// given a new leaf, whose backward pass does nothing else. The nodes that tie it in are dead from the
/// start, so the first sweep of the graph frees them. If that is another rank's, the two share the graph.
pub(super) struct Sweep {
    leaves: Vec<Tensor<1>>,
    stack: usize,
    freed_by: Arc<Mutex<Vec<ThreadId>>>,
}

struct Tie(Arc<Mutex<Vec<ThreadId>>>);

impl Drop for Tie {
    fn drop(&mut self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(thread::current().id());
    }
}

impl Sweep {
    /// Burn walks the live part of a graph recursively, with at most so many bytes of stack for a node.
    const FRAME: usize = 1 << 10;
    /// For nodes that lie deeper than any of the tensors.
    const SPARE_FRAMES: usize = 1 << 10;

    pub(super) fn new(mut tensors: Vec<Tensor<1>>) -> Self {
        tensors.retain(Tensor::is_tracked);
        let kind = |x: &Tensor<1>| (x.device(), x.gradient_checkpointing_strategy());
        let freed_by = Arc::<Mutex<_>>::default();
        let leaves = tensors.chunk_by(|a, b| kind(a) == kind(b)).map(|alike| {
            let leaf = alike[0].clone().detach().require_grad();
            for tensor in alike {
                let mut parents = only(Some(tensor.clone().into_dispatch()));
                parents[1] = Some(leaf.clone().into_dispatch());
                let tie = Tie(freed_by.clone());
                drop(custom_op(detached(tensor), parents, None, move |_| {
                    let _ = &tie;
                    only(None)
                }));
            }
            leaf
        });
        let deepest = tensors.iter().map(depth).max().unwrap_or(0) as usize;
        let stack = (deepest + Self::SPARE_FRAMES) * Self::FRAME;
        Self { leaves: leaves.collect(), stack, freed_by }
    }

    /// Returns whether another thread had swept one of the graphs first.
    pub(super) fn run(self) -> Result<bool> {
        let (Self { leaves, stack, freed_by }, own) = (self, thread::current().id());
        let sweep = || leaves.into_iter().for_each(|leaf| drop(leaf.backward()));
        // It panics if it gets no memory for the stack.
        panic::catch_unwind(AssertUnwindSafe(|| stacker::maybe_grow(stack, 2 * stack, sweep)))
            .map_err(|_| Error::Exhausted("there is no memory to walk Burn's graph".into()))?;
        Ok(freed_by.lock().unwrap_or_else(PoisonError::into_inner).iter().any(|&id| id != own))
    }
}
