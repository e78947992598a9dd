use std::{fmt, sync::Arc};

use ring_attention_engine::{self as engine, Result};

use crate::{attention::Attention, autodiff::Tape};

/// The keys and values of a model's layers, sharded evenly over the ranks, for generating text.
///
/// [`append`](Self::append) gives an [`Attention`] for some new tokens, which is used like any other.
/// Its calls belong to the layers in turn: each stores its keys and values, and attends causally to
/// all that the layer has. So the same model code serves training, prefill and decoding.
///
/// ```
/// use burn::tensor::{Device, Distribution, Tensor};
/// use ring_attention::{CacheConfig, RingAttention, SelfAttentionConfig};
///
/// let (ring, device) = (RingAttention::builder().build()?, Device::flex());
/// let config = SelfAttentionConfig::new(32, 4).rotary(1e4);
/// let layers = [config.init(&device)?, config.init(&device)?];
///
/// let mut cache = ring.cache(CacheConfig::new(layers.len()))?;
/// for tokens in [100, 1, 1] {
///     let attention = cache.append(tokens)?;
///     let embedded = Tensor::<3>::random([1, tokens, 32], Distribution::Default, &device);
///     let mut x = attention.shard(embedded, 1)?;
///     for layer in &layers {
///         x = layer.forward(x, &attention)?;
///     }
///     assert_eq!(attention.gather(x, 1)?.dims(), [1, tokens, 32]);
/// }
/// assert_eq!(cache.lengths(), [102]);
/// # Ok::<(), ring_attention::Error>(())
/// ```
///
/// All ranks make the same appends and truncations. Those send nothing; ranks that differ get an error
/// from the next call.
pub struct Cache {
    pub(crate) engine: engine::Cache,
    pub(crate) tape: Arc<Tape>,
}

impl Cache {
    /// The tokens that each batch entry has had, including any that a window has dropped.
    pub fn lengths(&self) -> &[usize] {
        self.engine.lengths()
    }

    /// The memory that this rank holds for all layers.
    pub fn bytes(&self) -> usize {
        self.engine.bytes()
    }

    /// Adds so many tokens to every entry: a prompt, a chunk of one, or the next token. Each layer
    /// must then have one call of the attention, in which a rank passes its share of those tokens.
    pub fn append(&mut self, tokens: usize) -> Result<Attention> {
        Ok(Attention { engine: self.engine.append(tokens)?, tape: self.tape.clone() })
    }

    /// [`append`](Self::append), with a count for each entry. The step has as many tokens as the
    /// largest; in the other entries, padding follows the real ones, and is neither stored nor seen.
    pub fn append_each(&mut self, tokens: &[usize]) -> Result<Attention> {
        Ok(Attention { engine: self.engine.append_each(tokens)?, tape: self.tape.clone() })
    }

    /// Shortens each entry to its length here, as after tokens that were drafted and rejected. A length
    /// of 0 frees the entry for another sequence. Under a window, any other length must not be before
    /// the start of the latest append, as the keys that it would need are gone.
    pub fn truncate(&mut self, lengths: &[usize]) -> Result<()> {
        self.engine.truncate(lengths)
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.engine.fmt(f)
    }
}
