//! What the executor asks of a kernel, and what it gives it.

use std::ops::Range;

use crate::{
    error::Result,
    spec::{Kv, Packed, PageTable, RangeTable},
};

/// The keys and values of one ring step, for the K/V heads of the current chunk.
pub(crate) struct KvBlock<'a, M: ?Sized> {
    pub(crate) arrays: Kv<KvRows<'a, M>>,
    pub(crate) heads: Vec<HeadRows<'a>>,
    /// Whether no further block of this chunk follows. False is always safe.
    pub(crate) last: bool,
}

/// The memory of a block's keys, or of its values.
pub(crate) struct KvRows<'a, M: ?Sized> {
    pub(crate) memory: &'a M,
    /// The elements from one row of a head to the next. Those of quantized rows are bytes.
    pub(crate) stride: usize,
}

/// One K/V head of one batch entry, within a block.
#[derive(Clone)]
pub(crate) struct HeadRows<'a> {
    /// Its rows among those of the whole block, which is where their [gradients](KvGradients) lie.
    pub(crate) rows: Range<usize>,
    /// The element at which its first key starts, and its first value.
    pub(crate) starts: Kv<usize>,
    /// Where its rows lie from there. Only a cache's own block is paged, and then all its heads are.
    /// The table covers every row, but those that no query sees may hold anything.
    pub(crate) pages: PageTable<'a>,
    /// For each query, which of the head's rows it sees, counted from the first.
    pub(crate) ranges: &'a RangeTable<Packed>,
    /// The global position of each row, if any score option [uses](super::Params::use_positions) it.
    /// In a cache's step they need not rise.
    pub(crate) positions: &'a [u32],
}

/// The f32 gradients of a block's keys and of its values, with no gaps, where they are wanted.
pub(crate) type KvGradients<'a, M> = Kv<Option<&'a mut M>>;

/// Told of each batch of query-key pairs that is done. An error stops the kernel.
pub(crate) type Monitor<'a> = &'a (dyn Fn(u64) -> Result<()> + Sync);

/// One pass over this rank's queries, a chunk of K/V heads at a time.
pub(crate) trait Kernel<M: ?Sized> {
    /// What users are told has run.
    fn name(&self) -> &'static str;

    /// Starts on these K/V heads, which are numbered through the whole batch.
    fn begin_chunk(&mut self, kv_heads: Range<usize>) -> Result<()>;

    /// Folds a block into the f32 state of the chunk's queries, and adds to the block's `gradients`.
    fn update(
        &mut self,
        block: &KvBlock<M>,
        gradients: KvGradients<M>,
        monitor: Monitor,
    ) -> Result<()>;

    /// Writes the results of the chunk's queries.
    fn end_chunk(&mut self) -> Result<()>;

    /// Writes the results that sum over all chunks.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
