//! The dK or the dV of a chunk of heads, in f32, on its way back to the rank that owns the rows.
//!
//! A rank sums into a fresh buffer at each step. What earlier ranks summed for the same rows arrives
//! meanwhile, and is added after. During the next stage the buffer leaves: rows that the next rank now
//! holds go on to it, and the rest to their owner.

use std::{borrow::BorrowMut, sync::Arc};

use super::{
    head_chunk::{HeadChunk, PackedRows},
    link::{Arrivals, Link},
};
use crate::{
    device::{Combine, Device},
    error::Result,
    plan::{Schedule, Step, Transfer},
    spec::RowType,
};

pub(super) struct Accumulator<'a, D: Device> {
    chunk: &'a HeadChunk<'a>,
    schedule: &'a Schedule,
    row_type: RowType,
    /// For the rank's own rows.
    own: D::Buffer,
    /// For each borrowed block of this stage, unless it is empty.
    current: Vec<Option<D::Buffer>>,
    /// For those of the stage before.
    leaving: Vec<Leaving<'a, D::Buffer>>,
}

struct Leaving<'a, B> {
    step: &'a Step,
    sums: PackedRows<'a, B>,
}

/// Sums that another rank sends during a stage.
struct Arrival<'a> {
    /// Which of the stage's borrowed blocks they are for, or `None` for the rank's own rows.
    block: Option<usize>,
    transfer: &'a Transfer,
}

impl<'a, D: Device> Accumulator<'a, D> {
    pub(super) fn new(
        link: &mut Link<D>,
        chunk: &'a HeadChunk<'a>,
        schedule: &'a Schedule,
        columns: usize,
    ) -> Result<Self> {
        let row_type = RowType::f32(columns);
        let own = zeros(link, row_type.bytes(chunk.count(&schedule.home().block.rows)))?;
        Ok(Self { chunk, schedule, row_type, own, current: Vec::new(), leaving: Vec::new() })
    }

    /// After the last stage, what all ranks have added for this one's rows.
    pub(super) fn into_own(self) -> D::Buffer {
        self.own
    }

    /// Where the kernel adds for one of this stage's blocks. A stage that borrows none works on the
    /// rank's own rows.
    pub(super) fn sums(&mut self, block: usize) -> &mut D::Memory {
        self.current.get_mut(block).and_then(Option::as_mut).unwrap_or(&mut self.own).borrow_mut()
    }

    fn arrivals(&self, stage: usize) -> impl Iterator<Item = Arrival<'a>> + use<'a, D> {
        let now = self.schedule.borrowed(stage).iter().enumerate().filter(|(_, step)| step.relayed);
        let before = self.schedule.borrowed(stage.saturating_sub(1)).iter();
        let returning = before.filter_map(|step| step.grads_from_borrower.as_ref());
        now.map(|(block, step)| Arrival { block: Some(block), transfer: &step.block })
            .chain(returning.map(|transfer| Arrival { block: None, transfer }))
    }

    /// Adds the stage's transfers to the link's batch, and makes room for its sums.
    pub(super) fn begin_stage(&mut self, link: &mut Link<D>, stage: usize) -> Result<()> {
        let (chunk, steps) = (self.chunk, self.schedule.borrowed(stage));
        for Arrival { transfer, .. } in self.arrivals(stage) {
            chunk.receive(link, self.row_type, transfer, stage)?;
        }
        for Leaving { step, sums } in &self.leaving {
            let onward = steps.first().and_then(|step| step.relay.as_ref());
            for transfer in onward.into_iter().chain(&step.grads_to_owner) {
                chunk.send(link, sums, transfer, stage)?;
            }
        }
        for step in steps {
            let bytes = self.row_type.bytes(chunk.count(&step.block.rows));
            self.current.push((bytes > 0).then(|| zeros(link, bytes)).transpose()?);
        }
        Ok(())
    }

    /// Adds in what has arrived, and has this stage's sums leave during the next.
    pub(super) fn end_stage(
        &mut self,
        link: &mut Link<D>,
        arrivals: &mut Arrivals,
        stage: usize,
    ) -> Result<()> {
        let (chunk, row_type, schedule) = (self.chunk, self.row_type, self.schedule);
        let steps = schedule.borrowed(stage);
        for Arrival { block, transfer } in self.arrivals(stage) {
            let Some(arrived) = chunk.arrived(link, arrivals, row_type, transfer)? else {
                continue;
            };
            let (target, step) = match block {
                Some(block) => (self.sums(block), &steps[block]),
                None => (self.own.borrow_mut(), schedule.home()),
            };
            let spans = chunk.spans(row_type, &step.block.rows, &transfer.rows);
            link.unpack(Combine::Add, arrived.buffer, target, spans)?;
        }
        self.leaving.drain(..).for_each(|gone| link.reclaim(gone.sums.buffer));
        for (step, buffer) in steps.iter().zip(self.current.drain(..)) {
            let Some(buffer) = buffer.map(Arc::new) else { continue };
            let sums = PackedRows { buffer, row_type, rows: &step.block.rows };
            self.leaving.push(Leaving { step, sums });
        }
        Ok(())
    }
}

fn zeros<D: Device>(link: &mut Link<D>, bytes: usize) -> Result<D::Buffer> {
    let mut buffer = link.pool.take(bytes)?;
    link.device.clear(buffer.borrow_mut(), bytes)?;
    Ok(buffer)
}
