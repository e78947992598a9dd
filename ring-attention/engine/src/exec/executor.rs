//! The one loop: post the transfers of the next stage, compute this one, wait.
//!
//! The K/V heads of the batch go round the ring a chunk at a time, so a rank holds its own shard, one
//! small block in use and one in flight. All ranks go through the same chunks and stages and post one
//! batch for each, so the loop needs no buffering and suits a transport that runs batches in order.

use std::borrow::Borrow;

use super::{
    accumulator::Accumulator,
    head_chunk::{BlockSource, HeadChunk, OwnKeys, PackedRows},
    link::Link,
};
use crate::{
    device::{Device, Kernel, KvBlock, ViewMut},
    error::Result,
    plan::{Lengths, Plan, Schedule, head_chunks},
    spec::{Dimensions, Interval, Kv, Packed, Precision},
};

/// One pass, on which all ranks have agreed.
pub(crate) struct Executor<'a> {
    pub(crate) plan: &'a Plan,
    /// Of the heads and queries that this rank computes.
    pub(crate) dims: Dimensions,
    pub(crate) precision: Precision,
    pub(crate) chunk_bytes: usize,
    /// Whether the kernel needs each key's global position.
    pub(crate) with_positions: bool,
}

impl Executor<'_> {
    /// Takes `kernel` through every block that this rank's queries see.
    ///
    /// The `gradients` get what all ranks add up for the rank's `own` keys and values.
    pub(crate) fn run<D: Device>(
        &self,
        link: &mut Link<D>,
        kernel: &mut dyn Kernel<D::Memory>,
        own: &OwnKeys<D::Memory>,
        mut gradients: Kv<Option<ViewMut<D::Memory>>>,
    ) -> Result<()> {
        let Self { plan, ref dims, with_positions, .. } = *self;
        let (device, counters, schedule) = (link.device, link.counters, &plan.schedule);
        // Keys take room only as blocks that arrive, or as the sums of their gradients.
        let in_place =
            schedule.stages() == 1 && gradients.as_ref().into_iter().all(Option::is_none);
        let bulk = Lengths { keys: if in_place { 0 } else { plan.bulk.keys }, ..plan.bulk };
        let count = head_chunks(dims, self.precision, bulk, self.chunk_bytes);
        let start =
            |chunk: usize| (chunk as u64 * dims.all_kv_heads() as u64 / count as u64) as usize;
        for kv_heads in (0..count).map(|chunk| start(chunk)..start(chunk + 1)) {
            let chunk = &HeadChunk { plan, kv_heads, per_entry: dims.kv_heads, with_positions };
            counters.computing(|| kernel.begin_chunk(chunk.kv_heads.clone()))?;
            let mut accumulators = gradients.as_ref().try_map(|target| {
                let new = |target: &ViewMut<_>| {
                    Accumulator::new(link, chunk, schedule, target.shape()[3])
                };
                target.as_ref().map(new).transpose()
            })?;
            let sums = accumulators.as_mut().map(Option::as_mut);
            Circuit {
                chunk,
                schedule,
                own,
                accumulators: sums,
                exported: None,
                received: Vec::new(),
            }
            .run(link, kernel)?;
            counters.computing(|| kernel.end_chunk())?;
            for (accumulator, target) in accumulators.zip(gradients.as_mut()) {
                let (Some(accumulator), Some(target)) = (accumulator, target) else { continue };
                let (sums, heads) = (accumulator.into_own(), chunk.kv_heads.clone());
                counters.computing(|| device.round(target.view_mut(), heads, sums.borrow()))?;
                link.pool.give(sums);
            }
        }
        counters.computing(|| kernel.finish())
    }
}

/// One chunk of heads on its way round the ring.
struct Circuit<'a, 'c, D: Device> {
    chunk: &'c HeadChunk<'c>,
    schedule: &'c Schedule,
    own: &'a OwnKeys<'a, D::Memory>,
    accumulators: Kv<Option<&'a mut Accumulator<'c, D>>>,
    /// The rank's own rows that others need, until the last of them has been sent.
    exported: Option<Kv<PackedRows<'c, D::Buffer>>>,
    /// The blocks of the current stage, or `None` for one that has no rows in this chunk.
    received: Vec<Option<Kv<PackedRows<'c, D::Buffer>>>>,
}

impl<D: Device> Circuit<'_, '_, D> {
    fn run(mut self, link: &mut Link<D>, kernel: &mut dyn Kernel<D::Memory>) -> Result<()> {
        const SUBJECT: &str = "rows of keys, values or their gradients";
        let (chunk, schedule) = (self.chunk, self.schedule);
        if schedule.stages() == 1 && self.accumulators.as_ref().into_iter().all(Option::is_none) {
            let all = Interval::new(0, schedule.home().shard.len());
            return self.compute(link, kernel, 0, Some(all), true);
        }
        if chunk.count(&schedule.exported) > 0 {
            self.exported = Some(chunk.pack(link, self.own, &schedule.exported)?);
        }

        // Gradients leave one stage after their step. So that the last of them also travel during
        // compute, half of the work on the rank's own keys waits for an extra stage at the end.
        let (stages, keys) = (schedule.stages(), schedule.home().shard.len());
        let extra = stages > 1 && (self.accumulators.k.is_some() || self.accumulators.v.is_some());
        let split = if extra { chunk.plan.middle(schedule.home()) } else { keys };
        let end = stages + usize::from(extra);
        for stage in 0..end {
            let own_rows = match stage {
                0 => Some(Interval::new(0, split)),
                _ if stage < stages => None,
                _ => Some(Interval::new(split, keys)),
            };
            self.prepare_transfers(link, stage)?;
            let early = (!link.is_asynchronous()).then(|| link.post(SUBJECT)).transpose()?;
            self.compute(link, kernel, stage, own_rows, stage + 1 == end)?;
            let in_flight = early.map_or_else(|| link.post(SUBJECT), Ok)?;
            let arrivals = &mut link.wait(in_flight)?;

            let spent = self.exported.take_if(|_| !schedule.exports_from(stage + 2));
            let spent = self.received.drain(..).chain([spent]).flatten().flatten();
            spent.for_each(|packed| link.reclaim(packed.buffer));
            for next in schedule.borrowed(stage + 1) {
                let row_types = self.own.arrays.map(|own| own.geometry.row_type());
                let Kv { k, v } =
                    row_types.try_map(|of| chunk.arrived(link, arrivals, of, &next.block))?;
                self.received.push(k.zip(v).map(|(k, v)| Kv { k, v }));
            }
            for accumulator in self.accumulators.as_mut().into_iter().flatten() {
                accumulator.end_stage(link, arrivals, stage)?;
            }
        }
        Ok(())
    }

    /// Adds to the link's batch all that travels during `stage`: the blocks of the next, and gradients.
    fn prepare_transfers(&mut self, link: &mut Link<D>, stage: usize) -> Result<()> {
        let chunk = self.chunk;
        let in_use = match stage {
            0 => self.exported.as_ref(),
            _ => self.received.first().and_then(Option::as_ref),
        };
        for next in self.schedule.borrowed(stage + 1) {
            for own in self.own.arrays {
                chunk.receive(link, own.geometry.row_type(), &next.block, stage)?;
            }
            for (source, transfer) in
                [(in_use, &next.relay), (self.exported.as_ref(), &next.supply)]
            {
                let (Some(source), Some(transfer)) = (source, transfer) else { continue };
                source.as_ref().try_map(|packed| chunk.send(link, packed, transfer, stage))?;
            }
        }
        let mut accumulators = self.accumulators.as_mut().into_iter().flatten();
        accumulators.try_for_each(|accumulator| accumulator.begin_stage(link, stage))
    }

    /// Gives the kernel some `own_rows`, or else the blocks that were received for `stage`.
    fn compute(
        &mut self,
        link: &Link<D>,
        kernel: &mut dyn Kernel<D::Memory>,
        stage: usize,
        own_rows: Option<Interval<Packed>>,
        is_last_stage: bool,
    ) -> Result<()> {
        let (group, counters) = (link.group, link.counters);
        let monitor = |pairs| {
            counters.add_pairs(pairs);
            group.report_progress();
            Ok(group.check()?)
        };
        let steps = match own_rows {
            Some(_) => std::slice::from_ref(self.schedule.home()),
            None => self.schedule.borrowed(stage),
        };
        for (index, step) in steps.iter().enumerate() {
            let source: BlockSource<D> = match self.received.get(index) {
                _ if own_rows.is_some() => BlockSource::Own(self.own),
                Some(Some(packed)) => BlockSource::Received(packed),
                _ => continue,
            };
            let gradients = self.accumulators.as_mut().map(|of| Some(of.as_mut()?.sums(index)));
            let last = is_last_stage && index + 1 == steps.len();
            let update = |block: &KvBlock<_>| kernel.update(block, gradients, &monitor);
            counters.computing(|| self.chunk.with_block(&source, step, own_rows, last, update))?;
        }
        Ok(())
    }
}
