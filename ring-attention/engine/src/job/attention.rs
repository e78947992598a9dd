use std::{fmt, sync::Arc};

use comm_core::Communicator;

use super::rank::Rank;
use crate::{
    cache::CacheStep,
    error::{Result, require},
    plan::ShardedSequence,
    spec::{Layout, Sequence},
};

/// Attention over one [`Sequence`], or one step of a [`Cache`](crate::Cache), planned for this rank.
/// Use it for every layer.
///
/// Its passes are collective: all ranks make the same ones in the same order, each from one thread at
/// a time, and a rank with no tokens passes empty views. Ranks whose calls or sequences differ get an
/// error that shows both sides.
#[derive(Clone)]
pub struct Attention {
    pub(super) rank: Rank,
    pub(super) sharded: Arc<ShardedSequence>,
    pub(super) step: Option<Arc<CacheStep>>,
    /// The layer of the step that its calls are for, if they are not for each in turn.
    pub(super) layer: Option<usize>,
}

impl Rank {
    /// Plans this rank's part of attention over `sequence`. It sends nothing, and is cheap enough to
    /// call for each batch.
    pub fn prepare(&self, sequence: Sequence) -> Result<Attention> {
        let sharded = Arc::new(ShardedSequence::new(sequence, &self.cluster, self.rank())?);
        Ok(Attention { rank: self.clone(), sharded, step: None, layer: None })
    }
}

impl Attention {
    /// Attention under the mask and strategy of another `sequence` of the same lengths, on this one's
    /// shards, whatever layout it names. It serves a model's other layers under any layout, and sends nothing.
    pub fn with_mask(&self, sequence: Sequence) -> Result<Self> {
        require!(
            self.step.is_none(),
            "the masks of a cache's step are its own: give each layer its window in the cache's settings"
        );
        let sharded = Arc::new(self.sharded.with_mask(sequence)?);
        Ok(Self { rank: self.rank.clone(), sharded, step: None, layer: None })
    }

    /// In a cache's step, the attention of the layer with this `number`. Otherwise each call is that of
    /// the first layer that has had none. Outside a cache all layers are alike, so this is a clone.
    pub fn layer(&self, number: usize) -> Result<Self> {
        let Some(step) = &self.step else { return Ok(self.clone()) };
        let (rank, sharded) = (self.rank.clone(), step.layer(number)?.sharded().clone());
        Ok(Self { rank, sharded, step: Some(step.clone()), layer: Some(number) })
    }

    /// The rank that it was planned for.
    pub fn rank(&self) -> &Rank {
        &self.rank
    }

    /// The layout in use. It is never [`Layout::Auto`].
    pub fn layout(&self) -> Layout {
        self.sharded.layout
    }

    /// How many query-key pairs of this rank's queries are visible, for one head over a whole batch.
    pub fn pairs(&self, batch: usize) -> u64 {
        self.sharded.pairs(batch)
    }
}

impl fmt::Debug for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Attention({}; {:?})", self.sharded.signature, self.rank.group())
    }
}
