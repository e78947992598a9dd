//! The f32 gradients of a piece's keys, or of its values, on their way home.
//!
//! A rank sums into a fresh array at each step. What earlier ranks summed for the same rows arrives
//! meanwhile, and is added after. During the next turn the array leaves: rows that the next rank now
//! holds go on to it, and the rest to their owner.

use comm_core::{Batch, ElementType, Message};

use super::{
    Spares,
    piece::{Format, Held, Piece},
};
use crate::{
    Result,
    kernel::Storage,
    plan::{Parcel, Selection, Step, Tour},
};

pub(super) struct Tally<'a, M> {
    piece: &'a Piece<'a>,
    tour: &'a Tour,
    format: Format,
    /// For the rank's own rows.
    home: M,
    /// For each borrowed block of this turn, unless it is empty.
    current: Vec<Option<M>>,
    /// For those of the turn before.
    leaving: Vec<(&'a Step, Held<'a, M>)>,
}

impl<'a, M: Storage> Tally<'a, M> {
    pub(super) fn new(
        piece: &'a Piece<'a>,
        tour: &'a Tour,
        columns: usize,
        spares: &mut Spares<M>,
    ) -> Result<Self> {
        let format = Format { element: ElementType::F32, columns };
        let home = zeros(piece, format, &tour.home().block.rows, spares)?;
        Ok(Self { piece, tour, format, home, current: Vec::new(), leaving: Vec::new() })
    }

    pub(super) fn home(&mut self) -> &mut M {
        &mut self.home
    }

    /// Where the kernel adds for one of this turn's blocks.
    pub(super) fn sums(&mut self, block: usize) -> &mut M {
        self.current.get_mut(block).and_then(Option::as_mut).unwrap_or(&mut self.home)
    }

    /// What arrives during a turn: earlier ranks' sums for one of its blocks, and sums that come home.
    fn arrivals(
        &self,
        turn: usize,
    ) -> impl Iterator<Item = (Option<usize>, &'a Parcel)> + use<'a, M> {
        let now = self.tour.borrowed(turn).iter().enumerate().filter(|(_, step)| step.second_hand);
        let before = self.tour.borrowed(turn.saturating_sub(1)).iter();
        let homecoming = before.filter_map(|step| Some((None, step.homecoming.as_ref()?)));
        now.map(|(block, step)| (Some(block), &step.block)).chain(homecoming)
    }

    pub(super) fn begin_turn(
        &mut self,
        mut batch: Batch,
        turn: usize,
        spares: &mut Spares<M>,
    ) -> Result<Batch> {
        let steps = self.tour.borrowed(turn);
        for (_, parcel) in self.arrivals(turn) {
            batch = self.piece.receive(batch, self.format, parcel, turn, spares)?;
        }
        for (before, leaving) in &self.leaving {
            let onward = steps.first().and_then(|step| step.relay.as_ref());
            for parcel in onward.into_iter().chain(&before.homeward) {
                batch = self.piece.send(batch, leaving, parcel, turn, spares)?;
            }
        }
        for rows in steps.iter().map(|step| &step.block.rows) {
            let sums = || zeros(self.piece, self.format, rows, spares);
            self.current.push((self.piece.count(rows) > 0).then(sums).transpose()?);
        }
        Ok(batch)
    }

    pub(super) fn end_turn(
        &mut self,
        messages: &mut impl Iterator<Item = Message>,
        turn: usize,
        spares: &mut Spares<M>,
    ) -> Result<()> {
        let (piece, format, tour) = (self.piece, self.format, self.tour);
        let steps = tour.borrowed(turn);
        for (block, parcel) in self.arrivals(turn) {
            let Some(arrived) = piece.arrived(messages, format, parcel, spares)? else { continue };
            let (target, step) = match block {
                Some(block) => (self.sums(block), &steps[block]),
                None => (&mut self.home, tour.home()),
            };
            target.add(piece.spans(format, &step.block.rows, &parcel.rows), &arrived.array.memory);
            spares.keep(arrived);
        }
        self.leaving.drain(..).for_each(|(_, gone)| spares.keep(gone));
        for (step, sums) in steps.iter().zip(self.current.drain(..)) {
            let held = |sums: M| Held { array: sums.into(), format, rows: &step.block.rows };
            self.leaving.extend(sums.map(|sums| (step, held(sums))));
        }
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
