//! Where the rows of a chunk of K/V heads lie in memory, and the messages that carry them.

use std::{borrow::Borrow, ops::Range, sync::Arc};

use comm_core::Descriptor;

use super::link::{Arrivals, Link};
use crate::{
    device::{Device, HeadRows, KvBlock, KvRows, View},
    error::Result,
    plan::{Plan, Selection, Step, Transfer},
    spec::{Interval, Kv, Packed, PageTable, RowType},
};

/// A buffer that holds, for each head of a chunk in order, the selected rows with their gaps closed.
pub(super) struct PackedRows<'a, B> {
    pub(super) buffer: Arc<B>,
    pub(super) row_type: RowType,
    pub(super) rows: &'a Selection,
}

/// A rank's whole shard of keys and values, where the caller or a cache has it.
pub(crate) struct OwnKeys<'a, M: ?Sized> {
    pub(crate) arrays: Kv<View<'a, M>>,
    /// If they are a cache's pool, the page table of each batch entry.
    pub(crate) pages: &'a [Vec<u32>],
}

impl<'a, M: ?Sized> OwnKeys<'a, M> {
    pub(crate) fn in_order(k: View<'a, M>, v: View<'a, M>) -> Self {
        Self { arrays: Kv { k, v }, pages: &[] }
    }

    /// That of a head which is numbered through the whole batch.
    fn page_table(&self, head: usize) -> PageTable<'a> {
        let pages = self.pages.get(head / self.arrays.k.shape()[1]);
        pages.map_or(PageTable::default(), |pages| PageTable(pages))
    }
}

/// Where the keys and values of a step are.
pub(super) enum BlockSource<'a, D: Device> {
    Own(&'a OwnKeys<'a, D::Memory>),
    Received(&'a Kv<PackedRows<'a, D::Buffer>>),
}

pub(super) struct HeadChunk<'a> {
    pub(super) plan: &'a Plan,
    /// They are numbered through the whole batch.
    pub(super) kv_heads: Range<usize>,
    /// The K/V heads of one batch entry.
    pub(super) per_entry: usize,
    /// Whether the kernel needs each key's global position.
    pub(super) with_positions: bool,
}

/// One head of a chunk, within some [`PackedRows`].
struct PackedHead {
    number: usize,
    /// Of the mask.
    variant: usize,
    rows: Range<usize>,
}

impl HeadChunk<'_> {
    fn variant(&self, head: usize) -> usize {
        self.plan.batch.variant(head / self.per_entry)
    }

    fn heads(&self, selection: &Selection) -> impl Iterator<Item = PackedHead> {
        self.kv_heads.clone().scan(0, |end, number| {
            let (variant, start) = (self.variant(number), *end);
            *end += selection.of(variant).len();
            Some(PackedHead { number, variant, rows: start..*end })
        })
    }

    /// The selected rows of all its heads.
    pub(super) fn count(&self, selection: &Selection) -> usize {
        self.heads(selection).last().map_or(0, |head| head.rows.end)
    }

    /// The bytes of the `wanted` rows, within a buffer of the `present` ones.
    pub(super) fn spans(
        &self,
        row_type: RowType,
        present: &Selection,
        wanted: &Selection,
    ) -> impl Iterator<Item = Range<usize>> {
        self.heads(present).flat_map(move |PackedHead { variant, rows, .. }| {
            let runs = wanted.of(variant).iter().map(move |run| present.of(variant).pack(run));
            runs.map(move |run| {
                row_type.bytes(rows.start + run.start())..row_type.bytes(rows.start + run.end())
            })
        })
    }

    /// Copies some `rows` of the rank's `own` keys and values, so that they can be sent.
    pub(super) fn pack<'r, D: Device>(
        &self,
        link: &mut Link<D>,
        own: &OwnKeys<D::Memory>,
        rows: &'r Selection,
    ) -> Result<Kv<PackedRows<'r, D::Buffer>>> {
        own.arrays.try_map(|View { memory, geometry }| {
            let spans = self.heads(rows).flat_map(|PackedHead { number, variant, .. }| {
                let runs = rows.of(variant).iter();
                runs.flat_map(move |run| own.page_table(number).runs(run.start()..run.end()))
                    .flat_map(move |run| geometry.spans(number, run))
            });
            let row_type = geometry.row_type();
            let buffer = link.pack(memory, spans, row_type.bytes(self.count(rows)))?;
            Ok(PackedRows { buffer, row_type, rows })
        })
    }

    /// `None` if the transfer has no rows in this chunk, and so no message.
    fn descriptor(
        &self,
        row_type: RowType,
        transfer: &Transfer,
        stage: usize,
    ) -> Result<Option<Descriptor>> {
        let rows = self.count(&transfer.rows);
        let descriptor = Descriptor::new(row_type.dtype, [rows, row_type.columns])?;
        Ok((rows > 0).then(|| descriptor.tagged(stage as u64)))
    }

    pub(super) fn receive<D: Device>(
        &self,
        link: &mut Link<D>,
        row_type: RowType,
        transfer: &Transfer,
        stage: usize,
    ) -> Result<()> {
        let descriptor = self.descriptor(row_type, transfer, stage)?;
        descriptor.map_or(Ok(()), |descriptor| link.receive(transfer.peer, descriptor))
    }

    /// Takes what [`receive`](Self::receive) asked for from the front of the `arrivals`, if it asked
    /// for anything.
    pub(super) fn arrived<'r, D: Device>(
        &self,
        link: &mut Link<D>,
        arrivals: &mut Arrivals,
        row_type: RowType,
        transfer: &'r Transfer,
    ) -> Result<Option<PackedRows<'r, D::Buffer>>> {
        if self.count(&transfer.rows) == 0 {
            return Ok(None);
        }
        Ok(Some(PackedRows { buffer: link.landed(arrivals)?, row_type, rows: &transfer.rows }))
    }

    /// Sends the rows of a transfer straight from where they lie in `packed`.
    pub(super) fn send<D: Device>(
        &self,
        link: &mut Link<D>,
        packed: &PackedRows<D::Buffer>,
        transfer: &Transfer,
        stage: usize,
    ) -> Result<()> {
        let Some(descriptor) = self.descriptor(packed.row_type, transfer, stage)? else {
            return Ok(());
        };
        let spans = self.spans(packed.row_type, packed.rows, &transfer.rows);
        link.send(transfer.peer, descriptor, packed.buffer.clone(), spans)
    }

    /// Calls `work` with a step's keys and values as a kernel sees them. With `only`, the queries see no
    /// other rows than those.
    pub(super) fn with_block<D: Device>(
        &self,
        source: &BlockSource<D>,
        step: &Step,
        only: Option<Interval<Packed>>,
        last: bool,
        work: impl FnOnce(&KvBlock<D::Memory>) -> Result<()>,
    ) -> Result<()> {
        let (plan, first) = (self.plan, self.variant(self.kv_heads.start));
        let describe = |variant| {
            let ranges = plan.block_ranges(step, variant, only)?;
            let positions = self.with_positions.then(|| plan.block_positions(step, variant));
            Ok((ranges, positions.transpose()?.unwrap_or_default()))
        };
        let variants: Vec<_> =
            (first..=self.variant(self.kv_heads.end - 1)).map(describe).collect::<Result<_>>()?;
        let heads = self.heads(&step.block.rows).map(|head| {
            let (ranges, positions) = &variants[head.variant - first];
            let (starts, pages) = source.locate(&head);
            HeadRows { starts, pages, rows: head.rows, ranges, positions }
        });
        work(&KvBlock { arrays: source.arrays(), heads: heads.collect(), last })
    }
}

impl<D: Device> BlockSource<'_, D> {
    fn arrays(&self) -> Kv<KvRows<'_, D::Memory>> {
        match self {
            Self::Own(own) => own
                .arrays
                .map(|view| KvRows { memory: view.memory, stride: view.geometry.strides[2] }),
            Self::Received(packed) => packed.as_ref().map(|packed| KvRows {
                memory: (*packed.buffer).borrow(),
                stride: packed.row_type.columns,
            }),
        }
    }

    /// Where a head's memory starts, and where its rows lie from there.
    fn locate(&self, head: &PackedHead) -> (Kv<usize>, PageTable<'_>) {
        match self {
            Self::Own(own) => (
                own.arrays.map(|view| view.geometry.start_in_head(head.number, 0)),
                own.page_table(head.number),
            ),
            Self::Received(packed) => (
                packed.as_ref().map(|packed| head.rows.start * packed.row_type.columns),
                PageTable::default(),
            ),
        }
    }
}
