//! The f32 gradients of a piece's keys, or of its values, on their way home.
//!
//! A rank sums into a fresh array at each step. What earlier ranks summed for the same rows arrives
//! meanwhile, and is added after. During the next turn the array leaves: rows that the next rank now
//! holds go on to it, and the rest to their owner.

use std::sync::Arc;

use comm_core::{Batch, Communicator, ElementType, Message};

use super::{
    Spares,
    piece::{Format, Held, Piece},
};
use crate::{
    Result,
    kernel::{Rows, Storage},
    plan::{Parcel, Selection, Step},
};

pub(super) struct Tally<'a, M> {
    piece: &'a Piece<'a>,
    steps: &'a [Step],
    format: Format,
    /// For the rank's own rows.
    home: M,
    /// For the block in use, if that is another rank's.
    current: Option<M>,
    /// For the block before it.
    leaving: Option<Held<'a, M>>,
}

impl<'a, M: Storage> Tally<'a, M> {
    pub(super) fn new(
        piece: &'a Piece<'a>,
        columns: usize,
        spares: &mut Spares<M>,
    ) -> Result<Self> {
        let (steps, format) =
            (&piece.executor.plan.steps, Format { element: ElementType::F32, columns });
        let home = zeros(piece, format, &steps[0].block.rows, spares)?;
        Ok(Self { piece, steps, format, home, current: None, leaving: None })
    }

    /// Where the kernel adds during this turn. Outside a turn, the sums for the rank's own rows.
    pub(super) fn sums(&mut self) -> &mut M {
        self.current.as_mut().unwrap_or(&mut self.home)
    }

    /// What arrives during a turn: earlier ranks' sums for its block, and sums that come home.
    fn arrivals(&self, turn: usize) -> [Option<&'a Parcel>; 2] {
        let group = self.piece.executor.group;
        let previous = (group.rank() + group.world_size() - 1) % group.world_size();
        // The first rank to borrow a block has it from its owner, who keeps its own sums.
        let block = self.steps.get(turn).filter(|_| turn > 1).map(|step| &step.block);
        let before = turn.checked_sub(1).map(|before| &self.steps[before]);
        [
            block.filter(|block| block.peer == previous),
            before.and_then(|step| step.homecoming.as_ref()),
        ]
    }

    pub(super) fn begin_turn(
        &mut self,
        mut batch: Batch,
        turn: usize,
        spares: &mut Spares<M>,
    ) -> Result<Batch> {
        let step = self.steps.get(turn).filter(|_| turn > 0);
        for parcel in self.arrivals(turn).into_iter().flatten() {
            batch = self.piece.receive(batch, self.format, parcel, turn, spares)?;
        }
        if let Some(leaving) = &self.leaving {
            let onward = step.and_then(|step| step.relay.as_ref());
            for parcel in onward.into_iter().chain(&self.steps[turn - 1].homeward) {
                batch = self.piece.send(batch, leaving, parcel, turn)?;
            }
        }
        let rows = step.map(|step| &step.block.rows).filter(|rows| self.piece.count(rows) > 0);
        self.current = rows.map(|rows| zeros(self.piece, self.format, rows, spares)).transpose()?;
        Ok(batch)
    }

    pub(super) fn end_turn(
        &mut self,
        messages: &mut impl Iterator<Item = Message>,
        turn: usize,
        spares: &mut Spares<M>,
    ) -> Result<()> {
        let (piece, format, steps) = (self.piece, self.format, self.steps);
        let arrivals = self.arrivals(turn);
        let targets = [(self.current.as_mut(), turn), (Some(&mut self.home), 0)];
        for (parcel, (target, step)) in arrivals.into_iter().zip(targets) {
            if let Some(parcel) = parcel
                && let Some(arrived) = piece.arrived::<M>(messages, format, parcel)?
                && let Some(target) = target
            {
                target.add(
                    piece.spans(format, &steps[step].block.rows, &parcel.rows),
                    &arrived.array.memory,
                );
                spares.keep(arrived);
            }
        }
        self.leaving.take().into_iter().for_each(|gone| spares.keep(gone));
        self.leaving = self.current.take().map(|sums| Held {
            array: Rows { memory: Arc::new(sums), offset: 0 },
            format,
            rows: &steps[turn].block.rows,
        });
        Ok(())
    }

    pub(super) fn recycle(self, spares: &mut Spares<M>) {
        spares.give(self.home);
    }
}

fn zeros<M: Storage>(
    piece: &Piece,
    format: Format,
    rows: &Selection,
    spares: &mut Spares<M>,
) -> Result<M> {
    let bytes = format.bytes(piece.count(rows));
    let mut memory = spares.take(bytes)?;
    memory.clear(bytes);
    Ok(memory)
}
