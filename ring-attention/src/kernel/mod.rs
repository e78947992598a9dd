//! What the executor needs of a device. A kernel knows nothing of ranks, layouts or kinds of mask.

pub(crate) mod cpu;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) mod gpu;
mod options;
mod outputs;
mod softmax;

use std::{ops::Range, sync::Arc};

use comm_core::{ElementType, Memory};

pub(crate) use cpu::Wanted;
pub(crate) use options::{Alibi, Dense, Dropout, Options, mix};
pub(crate) use outputs::{Goal, Outputs, RowType, Saved, Upstream};
pub(crate) use softmax::{Finalized, RowGradients, RowTerms, Softmax};

use crate::{
    Dimensions, Result,
    interval::{Interval, Packed},
};

/// The dtype of q, k, v and the output. All arithmetic is in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Precision {
    F32,
    F16,
    BF16,
}

impl Precision {
    pub(crate) fn element(self) -> ElementType {
        match self {
            Self::F32 => ElementType::F32,
            Self::F16 => ElementType::F16,
            Self::BF16 => ElementType::BF16,
        }
    }
}

/// Dense rows that start `offset` bytes into some memory.
pub(crate) struct Rows<M> {
    pub(crate) memory: Arc<M>,
    pub(crate) offset: usize,
}

impl<M> From<M> for Rows<M> {
    fn from(memory: M) -> Self {
        Self { memory: Arc::new(memory), offset: 0 }
    }
}

impl<M> Clone for Rows<M> {
    fn clone(&self) -> Self {
        Self { memory: self.memory.clone(), offset: self.offset }
    }
}

/// What both passes of a call work on.
pub(crate) struct Task<'a, M> {
    /// Of the heads and queries that this rank computes.
    pub(crate) dims: Dimensions,
    pub(crate) precision: Precision,
    pub(crate) q: &'a Rows<M>,
    pub(crate) options: &'a Options<M>,
}

/// Keys and values for the units of the current piece.
pub(crate) struct Block<'a, M> {
    pub(crate) keys: &'a Rows<M>,
    pub(crate) values: &'a Rows<M>,
    pub(crate) units: Vec<Unit<'a>>,
    /// Whether no further block of this piece follows. False is always safe.
    pub(crate) last: bool,
}

/// One K/V head of one batch entry, within a block.
#[derive(Clone)]
pub(crate) struct Unit<'a> {
    /// Its rows among those of the block.
    pub(crate) rows: Range<usize>,
    /// For each query, which of those rows it sees, counted from the first.
    pub(crate) ranges: &'a [Interval<Packed>],
    /// The global position of each of those rows, if the kernel [needs](Needs) it.
    pub(crate) positions: &'a [u32],
}

/// What a kernel asks of the executor, besides keys and values.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    pub(crate) positions: bool,
    /// Sums for the gradients of the keys, and of the values.
    pub(crate) sums: [bool; 2],
}

/// The f32 gradients of a block's keys and of its values, row for row, where they are needed.
pub(crate) type Sums<'a, M> = [Option<&'a mut M>; 2];

/// Told of each batch of query-key pairs that is done. An error stops the kernel.
pub(crate) type Monitor<'a> = &'a (dyn Fn(u64) -> Result<()> + Sync);

/// A partial result is a query's f32 running state over some of the keys: so many statistics, which
/// are the largest score and the sum of e^(score - that), then the mean of the values under those
/// weights. Unlike their sum, that cannot overflow. With no keys, the largest score is `f32::MIN` and the
/// rest is 0; otherwise the sum is at least 1. A kernel may put a slightly lower score in the largest
/// one's place. A sink is no part of it.
pub(crate) const PARTIAL: usize = 2;

/// Memory that blocks live in, and all that the executor does to it.
pub(crate) trait Storage: Memory + Sized {
    fn clear(&mut self, bytes: usize);

    /// Adds the f32 values at the start of `source`, in order, to those in the `spans` of bytes.
    fn add(&mut self, spans: impl Iterator<Item = Range<usize>>, source: &Self);

    /// The same for [partial results](PARTIAL) of so many `columns`, which merge.
    fn merge(&mut self, spans: &[Range<usize>], source: &Self, columns: usize);

    /// Copies the bytes of `source` that lie in `from`, in order, to as many that lie in `to`.
    fn copy(&mut self, to: &[Range<usize>], source: &Self, from: &[Range<usize>]);
}

/// One pass over this rank's queries, a piece at a time. A piece is a range of units.
pub(crate) trait Kernel {
    type Storage: Storage;

    fn needs(&self) -> Needs;

    /// Starts a piece.
    fn begin(&mut self, units: Range<usize>) -> Result<()>;

    /// Folds a block into the f32 running state of the piece, and adds to the block's `sums`.
    fn update(
        &mut self,
        block: &Block<Self::Storage>,
        sums: Sums<Self::Storage>,
        monitor: Monitor,
    ) -> Result<()>;

    /// Writes the results of the piece. `sums` is what all ranks added for this rank's own rows.
    fn finish(&mut self, sums: Sums<Self::Storage>) -> Result<()>;
}
