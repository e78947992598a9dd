use std::{fmt, sync::Arc};

use burn::tensor::{DType, Device, Tensor, TensorData};
use ring_attention_engine::{self as engine, ElementType, Result, SequenceId, Tokens};

use crate::{
    attention::Attention,
    autodiff::Tape,
    device::{Lender, OnDevice, check_devices, detached, dispatch},
};

/// The keys and values of a model's layers, in pages that are sharded evenly over the ranks.
///
/// A [`step`](Self::step) gives some sequences new tokens, and returns an [`Attention`] for those, which
/// is used like any other. Each layer has one call of it, which stores its keys and values, and attends
/// causally to all that the layer has of each sequence. So the same model code serves training, prefill
/// and decoding. [`append`](Self::append) does the same for a fixed batch.
///
/// ```
/// use burn::tensor::{Device, Distribution, Tensor};
/// use ring_attention::{Attention, CacheConfig, RingAttention, SelfAttentionConfig};
///
/// let (ring, device) = (RingAttention::builder().build()?, Device::flex());
/// let config = SelfAttentionConfig::new(32, 4).rotary(1e4);
/// let layers = [config.init(&device)?, config.init(&device)?];
/// let model = |attention: Attention, tokens: usize| {
///     let embedded = Tensor::<3>::random([1, tokens, 32], Distribution::Default, &device);
///     let x = attention.shard(embedded, 1)?;
///     layers.iter().try_fold(x, |x, layer| layer.forward(x, &attention))
/// };
///
/// let mut cache = ring.cache(CacheConfig::new(layers.len()))?;
/// let prompt = cache.add();
/// model(cache.step([(prompt, 100)])?, 100)?;
///
/// // Two answers share the prompt's pages, while another request is read.
/// let (answer, other) = (cache.fork(prompt)?, cache.add());
/// model(cache.step([(prompt, 1), (answer, 1), (other, 30)])?, 32)?;
/// assert_eq!(cache.length(answer)?, 101);
/// # Ok::<(), ring_attention::Error>(())
/// ```
///
/// All ranks make the same changes. Only [`read`](Self::read) and [`write`](Self::write) send anything;
/// ranks that differ get an error from the next call. A change that is refused leaves the cache as it was.
pub struct Cache {
    pub(crate) engine: engine::Cache,
    pub(crate) tape: Arc<Tape>,
}

impl Cache {
    /// A new sequence, with no tokens.
    pub fn add(&mut self) -> SequenceId {
        self.engine.add()
    }

    /// A new sequence with the tokens and drafts of another. They share their pages, and a page is
    /// copied only when one of them writes to it.
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId> {
        self.engine.fork(sequence)
    }

    /// Ends a sequence, and frees the pages that no other shares. It [abandons](Self::abandon) the latest step.
    pub fn remove(&mut self, sequence: SequenceId) -> Result<()> {
        self.engine.remove(sequence)
    }

    /// The tokens that a sequence has had, including any that a window has dropped, but not its drafts.
    pub fn length(&self, sequence: SequenceId) -> Result<usize> {
        self.engine.length(sequence)
    }

    /// Adds tokens to any sequences: whole prompts, chunks of them, next tokens or drafts. The step's
    /// tensors have a batch of one, in which the tokens are packed in this order. Each layer must then
    /// have one call, in which a rank passes its share of those tokens.
    pub fn step(
        &mut self,
        tokens: impl IntoIterator<Item = impl Into<Tokens>>,
    ) -> Result<Attention> {
        self.engine.step(tokens).map(|step| self.attention(step))
    }

    /// A [`step`](Self::step) whose tensors have an entry for each of the sequences. It has as many
    /// tokens as the longest; in the others, padding follows the real ones, and is neither stored nor seen.
    pub fn padded_step(
        &mut self,
        tokens: impl IntoIterator<Item = impl Into<Tokens>>,
    ) -> Result<Attention> {
        self.engine.padded_step(tokens).map(|step| self.attention(step))
    }

    /// Makes the branch that ends in the draft `last` a sequence's next tokens, and drops its other
    /// [drafts](Tokens::tree). To drop them all, [`shorten`](Self::shorten) it to its length.
    pub fn keep(&mut self, sequence: SequenceId, last: usize) -> Result<()> {
        self.engine.keep(sequence, last)
    }

    /// Drops a sequence's tokens from `length` on. It [abandons](Self::abandon) the latest step.
    ///
    /// Under a window, it can go back to the [rollback](crate::CacheConfig::rollback) before the start
    /// of its latest step, or to its first tokens.
    pub fn shorten(&mut self, sequence: SequenceId, length: usize) -> Result<()> {
        self.engine.shorten(sequence, length)
    }

    /// Takes back the tokens of the latest step or [load](Self::load), unless all layers have stored them.
    pub fn abandon(&mut self) {
        self.engine.abandon();
    }

    /// What this rank's pages in use hold. It is the same on every rank.
    pub fn bytes(&self) -> usize {
        self.engine.bytes()
    }

    /// What is left of the [budget](crate::CacheConfig::budget), if there is one.
    pub fn free_bytes(&self) -> Option<usize> {
        self.engine.free_bytes()
    }

    /// The memory that this rank has allocated for pages, in use or not.
    pub fn reserved_bytes(&self) -> usize {
        self.engine.reserved_bytes()
    }

    /// Gives every rank the keys, and then the values, that one layer has of a sequence, as
    /// `[1, K/V heads, tokens, columns]` on `device`. It is collective.
    ///
    /// Under a window they are those that its next token would see: the first tokens, and then the most
    /// recent. A [quantized](crate::CacheConfig::quantize) cache gives f32.
    pub fn read(
        &self,
        sequence: SequenceId,
        layer: usize,
        device: &Device,
    ) -> Result<[Tensor<4>; 2]> {
        let engine::KeysAndValues { k, v, .. } = self.engine.read(sequence, layer)?;
        Ok([k, v].map(|rows| {
            let dtype = match rows.dtype() {
                ElementType::F16 => DType::F16,
                ElementType::BF16 => DType::BF16,
                _ => DType::F32,
            };
            let shape = rows.shape();
            Tensor::from_data(
                TensorData::from_bytes_vec(rows.into_memory(), shape, dtype),
                (device, dtype),
            )
        }))
    }

    /// A new sequence of this `length`. Each layer must then be [written](Self::write).
    pub fn load(&mut self, length: usize) -> Result<SequenceId> {
        self.engine.load(length)
    }

    /// Puts in one layer's keys and values of the sequence that is being [loaded](Self::load). It is
    /// collective: every rank passes the same, and keeps its share.
    ///
    /// They have all the sequence's tokens, or those that [`read`](Self::read) would give. They may come
    /// from a cache on any number of ranks.
    pub fn write(
        &mut self,
        sequence: SequenceId,
        layer: usize,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<()> {
        let (rank, device) = (self.engine.rank().clone(), k.device());
        dispatch(&rank, &device, Write { cache: &mut self.engine, sequence, layer, k, v })
    }

    /// The tokens that each entry of the [batch](crate::CacheConfig::batch) has had, including any that
    /// a window has dropped.
    pub fn lengths(&self) -> &[usize] {
        self.engine.lengths()
    }

    /// A [`padded_step`](Self::padded_step) that adds so many tokens to every entry of the
    /// [batch](crate::CacheConfig::batch): a prompt, a chunk of one, or the next token.
    pub fn append(&mut self, tokens: usize) -> Result<Attention> {
        self.engine.append(tokens).map(|step| self.attention(step))
    }

    /// [`append`](Self::append), with a count for each entry.
    pub fn append_each(&mut self, tokens: &[usize]) -> Result<Attention> {
        self.engine.append_each(tokens).map(|step| self.attention(step))
    }

    /// [Shortens](Self::shorten) each entry of the batch to its length here. A length of 0 frees the
    /// entry for another sequence.
    pub fn truncate(&mut self, lengths: &[usize]) -> Result<()> {
        self.engine.truncate(lengths)
    }

    fn attention(&self, engine: engine::Attention) -> Attention {
        Attention { engine, tape: self.tape.clone() }
    }
}

struct Write<'a> {
    cache: &'a mut engine::Cache,
    sequence: SequenceId,
    layer: usize,
    k: Tensor<4>,
    v: Tensor<4>,
}

impl OnDevice for Write<'_> {
    type Output = ();

    fn run<D: Lender>(self, device: D) -> Result<()> {
        let (Self { cache, sequence, layer, k, v }, device) = (self, &device);
        let lend = || {
            check_devices([("k", k.device()), ("v", v.device())])?;
            Ok([device.lend("k", detached(&k))?, device.lend("v", detached(&v))?])
        };
        let rank = cache.rank().clone();
        let [k, v] = lend().map_err(|error| rank.refuse(error))?;
        device.call(&rank, || cache.write(device, sequence, layer, k.view(), v.view()))
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.engine.fmt(f)
    }
}
