//! A backward pass on all ranks.
//!
//! Each rank must run every call that any rank's loss reaches, and no other. Burn tells which those are
//! only once a pass has begun, when no node can be added to it. So one rank, the one whose loss has the
//! deepest graph, begins first, and the others add the calls that it found to their own losses.

use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Mutex, PoisonError},
};

use burn::tensor::{Gradients, Tensor};
use comm_core::{Collectives, Communicator};
use ring_attention_engine::{Error, Result, support::require};

use super::{
    op::{custom_op, depth, only},
    tape::Tape,
};
use crate::device::detached;

thread_local! {
    /// Whether this thread is in [`catching`].
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// Leaves Burn's backward pass, which cannot return an error.
pub(super) fn unwind(error: Error) -> ! {
    if CATCHING.get() {
        panic::resume_unwind(Box::new(error));
    }
    panic!(
        "the backward pass of attention failed: {error} (RingAttention::backward returns this as an error)"
    );
}

/// Turns an [`unwind`], or a panic of Burn's own, into an error.
fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outer = CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(outer);
    outcome.unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no reason given");
        let burn = || Error::InvalidInput(format!("Burn's backward pass failed: {text}"));
        Err(payload.downcast_ref::<Error>().cloned().unwrap_or_else(burn))
    })
}

impl Tape {
    /// The backward pass of the scalar that `root` makes.
    pub(crate) fn backward(
        self: &Arc<Self>,
        root: impl FnOnce() -> Tensor<1>,
    ) -> Result<Gradients> {
        let outcome = catching(|| {
            let root = root();
            self.release_dead_calls(Some(&root))?;
            match leader(self, &root)? {
                leader if leader == self.rank.rank() => lead(self, root),
                leader => follow(self, leader, root),
            }
        });
        // A rank that had fewer calls than the others is found out here, and not left to be waited for.
        let signature =
            outcome.as_ref().map(|_| "the end of a backward pass").map_err(Error::clone);
        self.rank.collective(signature, |_, _| outcome)
    }
}

/// The first of the ranks whose losses have the deepest graph.
fn leader(tape: &Tape, root: &Tensor<1>) -> Result<usize> {
    let own = depth(root);
    let depths = tape.rank.collective(Ok("the start of a backward pass"), |_, group| {
        Ok(tape.rank.waiting(|| group.all_gather(vec![own]))?.concat())
    })?;
    let deepest = depths.iter().copied().max().unwrap_or(0);
    require!(deepest > 0, "nothing needs gradients: make the inputs on an autodiff device");
    Ok(depths.iter().position(|&depth| depth == deepest).unwrap_or(0))
}

/// Gives every rank the leader's `calls`.
fn announce(tape: &Tape, leader: usize, calls: Vec<u64>) -> Result<Vec<u64>> {
    tape.rank.collective(Ok("the calls of a backward pass"), |_, group| {
        Ok(tape.rank.waiting(|| group.broadcast(calls, leader))?)
    })
}

fn lead(tape: &Arc<Tape>, root: Tensor<1>) -> Result<Gradients> {
    let due = Arc::new(Mutex::new(Some(tape.clone())));
    let announce_once = move || {
        let tape = due.lock().unwrap_or_else(PoisonError::into_inner).take();
        tape.map(|tape| announce(&tape, tape.rank.rank(), tape.reached())).transpose()
    };
    let first_step = announce_once.clone();
    let top = custom_op(detached(&root), only(Some(root.into_dispatch())), None, move |gradient| {
        first_step().unwrap_or_else(|error| unwind(error));
        only(Some(gradient))
    });
    let gradients = catching(|| Ok(Tensor::<1>::from_dispatch(top).backward()));
    // If Burn refused to begin, the others are still waiting to find that out for themselves.
    announce_once()?;
    gradients
}

fn follow(tape: &Tape, leader: usize, mut root: Tensor<1>) -> Result<Gradients> {
    // Burn looks at the last term of a sum first. Calls of equal depth run in the order in which it
    // finds them, which this makes the leader's.
    for number in announce(tape, leader, Vec::new())?.into_iter().rev() {
        let node = tape.node(number)?.to_device(&root.device()).cast(root.dtype());
        root = root + node;
    }
    // Only the other ranks have gradients to make.
    if !root.is_tracked() {
        root = root.autodiff().require_grad();
    }
    Ok(root.backward())
}
