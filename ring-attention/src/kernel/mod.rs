//! What the executor needs of a device. A kernel knows nothing of ranks, layouts or kinds of mask.

pub(crate) mod cpu;

use std::{ops::Range, sync::Arc};

use comm_core::{ElementType, Memory};

use crate::{
    Result,
    interval::{Interval, Packed},
};

/// The dtype of q, k, v and the output. All arithmetic is in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

impl<M> Clone for Rows<M> {
    fn clone(&self) -> Self {
        Self { memory: self.memory.clone(), offset: self.offset }
    }
}

/// Keys and values for the units of the current piece.
pub(crate) struct Block<'a, M> {
    pub(crate) keys: &'a Rows<M>,
    pub(crate) values: &'a Rows<M>,
    pub(crate) units: Vec<Unit<'a>>,
}

/// One K/V head of one batch entry, within a block.
pub(crate) struct Unit<'a> {
    /// Its rows among those of the block.
    pub(crate) rows: Range<usize>,
    /// For each query, which of those rows it sees, counted from the first.
    pub(crate) ranges: &'a [Interval<Packed>],
}

/// Told of each batch of query-key pairs that is done. An error stops the kernel.
pub(crate) type Monitor<'a> = &'a (dyn Fn(u64) -> Result<()> + Sync);

/// One pass over this rank's queries, a piece at a time. A piece is a range of units.
pub(crate) trait Kernel {
    /// Where blocks live.
    type Memory: Memory;

    fn allocate(&self, bytes: usize) -> Result<Self::Memory>;

    /// Starts a piece.
    fn begin(&mut self, units: Range<usize>) -> Result<()>;

    /// Folds a block into the f32 running state of the piece.
    fn update(&mut self, block: &Block<Self::Memory>, monitor: Monitor) -> Result<()>;

    /// Writes the results of the piece.
    fn finish(&mut self) -> Result<()>;
}
