use std::{fmt, sync::Arc};

use comm_core::Communicator;

use super::{attention::Attention, rank::Rank};
use crate::{
    cache::{CacheConfig, CacheState},
    error::Result,
};

/// The keys and values of a model's layers, sharded evenly over the ranks, for generating text.
///
/// [`append`](Self::append) gives an [`Attention`] for some new tokens, which is used like any other.
/// Its calls belong to the layers in turn: each stores its keys and values, and attends causally to
/// all that the layer has.
///
/// All ranks make the same appends and truncations. Those send nothing; ranks that differ get an error
/// from the next call.
pub struct Cache {
    rank: Rank,
    pub(crate) state: CacheState,
}

impl Rank {
    /// An empty cache. It takes memory as it grows, and sends nothing.
    pub fn cache(&self, config: CacheConfig) -> Result<Cache> {
        Ok(Cache { rank: self.clone(), state: CacheState::new(config, self.world_size())? })
    }
}

impl Cache {
    /// The tokens that each batch entry has had, including any that a window has dropped.
    pub fn lengths(&self) -> &[usize] {
        self.state.lengths()
    }

    /// The memory that this rank holds for all layers.
    pub fn bytes(&self) -> usize {
        self.state.bytes()
    }

    /// Adds so many tokens to every entry: a prompt, a chunk of one, or the next token. Each layer
    /// must then have one call of the attention, in which a rank passes its share of those tokens.
    pub fn append(&mut self, tokens: usize) -> Result<Attention> {
        self.append_each(&vec![tokens; self.lengths().len()])
    }

    /// [`append`](Self::append), with a count for each entry. The step has as many tokens as the
    /// largest; in the other entries, padding follows the real ones, and is neither stored nor seen.
    pub fn append_each(&mut self, tokens: &[usize]) -> Result<Attention> {
        let (sharded, append) = self.state.append(tokens, &self.rank.cluster, self.rank.rank())?;
        let (rank, sharded) = (self.rank.clone(), Arc::new(sharded));
        Ok(Attention { rank, sharded, append: Some(Arc::new(append)) })
    }

    /// Shortens each entry to its length here, as after tokens that were drafted and rejected. A length
    /// of 0 frees the entry for another sequence. Under a window, any other length must not be before
    /// the start of the latest append, as the keys that it would need are gone.
    pub fn truncate(&mut self, lengths: &[usize]) -> Result<()> {
        self.state.truncate(lengths)
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cache({} layers, lengths {:?})", self.state.config.layers, self.lengths())
    }
}
