use std::{fmt, sync::Arc};

use burn::tensor::{Gradients, Tensor};
use comm_core::{Communicator, Group};
use ring_attention_engine::{CacheConfig, Rank, Rates, Result, Sequence, Stats};

use crate::{attention::Attention, autodiff::Tape, cache::Cache};

/// Settings for a [`RingAttention`], and the ways to form a job.
pub type Builder = ring_attention_engine::Builder<RingAttention>;

/// One rank of a job: its link to the others, and its compute threads.
///
/// It is also a [`Communicator`], for barriers, collectives and messages of your own, which never
/// mix with those of attention.
#[derive(Clone)]
pub struct RingAttention {
    pub(crate) engine: Rank,
    /// The same rank among those of all replicas, which share the parameters and the loss.
    pub(crate) job: Rank,
    tape: Arc<Tape>,
}

/// Has a rank of the engine take Burn's tensors too.
impl From<Rank> for RingAttention {
    fn from(engine: Rank) -> Self {
        Self { tape: Arc::new(Tape::new(engine.clone())), job: engine.clone(), engine }
    }
}

impl RingAttention {
    /// The settings, and the ways to form a job.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Makes `Auto` choose for ranks and links of these speeds, in place of those of each call's device.
    /// Every rank must be given the same.
    pub fn with_rates(self, rates: Rates) -> Result<Self> {
        Ok(Self { engine: self.engine.with_rates(rates)?, ..self })
    }

    /// Divides the ranks into so many data-parallel replicas of neighbours. It is collective.
    ///
    /// Attention, `rank()` and the collectives of the result are those of this rank's replica, which
    /// works on its own batches. [`replicate`](Self::replicate), [`mean_loss`](Self::mean_loss),
    /// [`sum_gradients`](Self::sum_gradients) and an [`accumulator`](Self::accumulator) still span all
    /// replicas. So a training loop gives the gradient of the mean over all their tokens, with no factor
    /// to apply.
    pub fn split_replicas(&self, replicas: usize) -> Result<Self> {
        Ok(Self { job: self.job.clone(), ..self.engine.split_replicas(replicas)?.into() })
    }

    /// The number of this rank's [replica](Self::split_replicas), by which to choose its batches.
    pub fn replica(&self) -> usize {
        self.job.rank() / self.world_size()
    }

    /// How many [replicas](Self::split_replicas) there are.
    pub fn replicas(&self) -> usize {
        self.job.world_size() / self.world_size()
    }

    /// Plans this rank's part of attention over `sequence`. It sends nothing, and is cheap enough to
    /// call for each batch.
    pub fn prepare(&self, sequence: Sequence) -> Result<Attention> {
        Ok(Attention { engine: self.engine.prepare(sequence)?, tape: self.tape.clone() })
    }

    /// An empty cache. It takes memory as it grows, and sends nothing.
    pub fn cache(&self, config: CacheConfig) -> Result<Cache> {
        Ok(Cache { engine: self.engine.cache(config)?, tape: self.tape.clone() })
    }

    /// `loss.backward()`, with a lost peer or a disagreement as an error instead of a panic. It is
    /// collective.
    ///
    /// A rank whose loss depends on fewer calls of attention than another's, or on none, still does its
    /// part in them. Calls that no rank's loss depends on are left as they are, so a batch can be
    /// skipped, and two graphs can each have their own backward pass.
    pub fn backward<const D: usize>(&self, loss: &Tensor<D>) -> Result<Gradients> {
        self.tape.backward(|| loss.clone().sum())
    }

    /// The instruction set of the CPU's kernel: `avx512`, `avx2`, `neon` or `scalar`.
    pub fn kernel(&self) -> &'static str {
        self.engine.cpu().kernel()
    }

    /// This rank's compute threads.
    pub fn threads(&self) -> usize {
        self.engine.cpu().threads()
    }

    /// What this rank has done so far.
    pub fn stats(&self) -> Stats {
        self.engine.stats()
    }

    /// The whole state of dropout, to save with a checkpoint. It is the same on every rank, and moves
    /// on with each call that drops weights. It is `None` until one is given or the first is drawn.
    pub fn seed(&self) -> Option<u64> {
        self.engine.seed()
    }

    /// Goes on from a saved [`seed`](Self::seed), as [`Builder::seed`] does. Every rank must be given
    /// the same.
    pub fn set_seed(&self, seed: u64) {
        self.engine.set_seed(seed);
    }
}

impl Communicator for RingAttention {
    fn group(&self) -> &Group {
        self.engine.group()
    }
}

impl fmt::Debug for RingAttention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RingAttention({:?}, {} × {})", self.group(), self.threads(), self.kernel())
    }
}
