//! A rank's calls that await their backward pass.
//!
//! A rank may have dropped a call's results while another's loss depends on its own, and then both must
//! do the backward pass. So a call is kept until no rank has any tensor that was computed from it.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError, Weak},
};

use burn::{backend::DispatchTensor, tensor::Tensor};
use comm_core::{Collectives, Communicator, Reduction};
use ring_attention_engine::{Error, Rank, Result, support::require};

use super::{
    op::Parents,
    probes::{ReachProbe, Sweep},
};

/// The two results of a call, or their gradients.
#[derive(Default)]
pub(crate) struct Results<T> {
    pub(crate) out: T,
    pub(crate) lse: T,
}

/// The gradients of the results, as far as the loss depends on them.
pub(super) type Upstream = Results<Option<DispatchTensor>>;

type Backward = Box<dyn FnOnce(Upstream) -> Result<Parents> + Send>;

pub(super) struct Entry {
    /// It keeps the graph below the call alive.
    pub(super) node: Tensor<1>,
    /// Of the node.
    pub(super) probe: ReachProbe,
    /// Alive while Burn has the node of `out` or of `lse`.
    pub(super) results: Weak<()>,
    pub(super) upstream: Upstream,
    pub(super) backward: Backward,
}

/// Its numbers, and so its length, are the same on every rank.
pub(crate) struct Tape {
    pub(super) rank: Rank,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    entries: BTreeMap<u64, Entry>,
    /// How many were alive at the last look.
    alive: usize,
}

fn missing(number: u64) -> Error {
    Error::InvalidInput(format!("call {number} of attention has had its backward pass already"))
}

impl Tape {
    pub(crate) fn new(rank: Rank) -> Self {
        Self { rank, state: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether it is time to [release dead calls](Self::release_dead_calls): at the first call
    /// of a step, and whenever the tape has doubled, which keeps the cost in proportion to the graph.
    pub(super) fn push(&self, number: u64, entry: Entry) -> bool {
        let mut state = self.lock();
        state.entries.insert(number, entry);
        state.entries.len() == 1 || state.entries.len() > 2 * state.alive
    }

    pub(super) fn take(&self, number: u64) -> Result<Entry> {
        self.lock().entries.remove(&number).ok_or_else(|| missing(number))
    }

    pub(super) fn set_aside(&self, number: u64, store: impl FnOnce(&mut Upstream)) {
        if let Some(entry) = self.lock().entries.get_mut(&number) {
            store(&mut entry.upstream);
        }
    }

    pub(super) fn node(&self, number: u64) -> Result<Tensor<1>> {
        self.lock()
            .entries
            .get(&number)
            .map(|entry| entry.node.clone())
            .ok_or_else(|| missing(number))
    }

    /// The calls that the backward pass under way will run, in the order in which Burn found them.
    pub(super) fn reached(&self) -> Vec<u64> {
        let state = self.lock();
        let visits =
            state.entries.iter().filter_map(|(&number, e)| Some((e.probe.time()?, number)));
        visits.collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// Frees the calls that no rank can reach any more, and Burn's graph around them. It is collective.
    ///
    /// It also refuses ranks that share a graph, be it that of a call or of their `loss`.
    pub(super) fn release_dead_calls(&self, loss: Option<&Tensor<1>>) -> Result<()> {
        loop {
            let (numbers, nodes): (Vec<u64>, Vec<_>) =
                self.lock().entries.iter().map(|(number, e)| (*number, e.node.clone())).unzip();
            let sweep = Sweep::new(nodes.into_iter().chain(loss.cloned()).collect());
            let signature = format!("a look at {} calls that await gradients", numbers.len());
            let mut flags = self.rank.collective(Ok(signature), |_, group| {
                let shared = sweep.run()? && group.world_size() > 1;
                let state = self.lock();
                let alive = state.entries.values().map(|entry| entry.results.strong_count() > 0);
                let mut flags: Vec<_> = alive.chain([shared]).map(u8::from).collect();
                drop(state);
                self.rank.waiting(|| group.all_reduce(&mut flags, Reduction::Max))?;
                Ok(flags)
            })?;
            require!(
                flags.pop() == Some(0),
                "ranks of one process share a tensor that needs gradients, as clones of a module do, \
                 and their backward passes would wait on each other: give each its own with \
                 RingAttention::replicate"
            );

            let mut state = self.lock();
            for (number, _) in numbers.iter().zip(flags).filter(|&(_, alive)| alive == 0) {
                state.entries.remove(number);
            }
            state.alive = state.entries.len();
            // A call's node that has gone may have been all that kept the layer before it alive.
            if state.alive == numbers.len() {
                return Ok(());
            }
        }
    }
}
