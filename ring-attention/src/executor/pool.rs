//! The reshuffles around the loop: a team pools its rows before it, and takes them back after.

use std::{ops::Range, sync::Arc};

use comm_core::{Batch, CommError, Communicator, Message};

use super::{Format, Link, Spans, Spares};
use crate::{
    Result,
    interval::{Interval, IntervalSet, Local},
    kernel::{Rows, Storage},
    plan::{Places, Round, Team},
};

/// The shape of an array of `[entries, heads, any number of rows]`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stack {
    pub(crate) entries: usize,
    pub(crate) heads: usize,
    pub(crate) format: Format,
}

impl Stack {
    pub(crate) fn bytes(self, rows: usize) -> usize {
        self.format.bytes(self.entries * self.heads * rows)
    }

    /// Where some `rows` of some `heads` lie, if the array starts at `offset` and has `length` rows.
    fn spans(
        self,
        (offset, length): (usize, usize),
        heads: &Range<usize>,
        rows: &IntervalSet<Local>,
    ) -> Spans {
        let planes = (0..self.entries)
            .flat_map(|entry| heads.clone().map(move |head| (entry * self.heads + head) * length));
        let at = |row| offset + self.format.bytes(row);
        let runs =
            |first| rows.iter().map(move |run| at(first + run.start())..at(first + run.end()));
        planes.flat_map(runs).collect()
    }

    /// The same, for every head.
    fn rows(self, length: usize, rows: &IntervalSet<Local>) -> Spans {
        self.spans((0, length), &(0..self.heads), rows)
    }
}

/// How a team divides an array. Each member holds its own rows of every head, and works on all rows of
/// its share of the heads.
pub(crate) struct Trade<'a> {
    pub(crate) stack: Stack,
    pub(crate) places: &'a Places,
    /// For each member. They may overlap.
    pub(crate) shares: Vec<Range<usize>>,
}

impl Trade<'_> {
    /// The rows of all members.
    pub(crate) fn length(&self) -> usize {
        self.places.iter().map(IntervalSet::len).sum()
    }

    /// Where the share of `other` lies, in the array that `member` holds.
    fn held(&self, member: usize, offset: usize) -> impl Fn(usize) -> Spans {
        let length = self.places[member].len();
        let all: IntervalSet<Local> = [Interval::new(0, length)].into_iter().collect();
        move |other| self.stack.spans((offset, length), &self.shares[other], &all)
    }

    /// Where the rows of `other` lie, in the array that `member` works on.
    fn pooled(&self, member: usize, offset: usize) -> impl Fn(usize) -> Spans {
        let (heads, length) = (self.shares[member].len(), self.length());
        let stack = Stack { heads, ..self.stack };
        move |other| stack.spans((offset, length), &(0..heads), &self.places[other])
    }
}

/// A member's part in its team's exchanges.
pub(crate) struct Pool<'a, M> {
    pub(crate) link: Link<'a>,
    pub(crate) team: &'a Team,
    pub(crate) spares: &'a mut Spares<M>,
}

impl<M: Storage> Pool<'_, M> {
    fn others(&self) -> Vec<usize> {
        (0..self.team.ranks.len()).filter(|&other| other != self.team.member).collect()
    }

    /// Gives each member the spans `from` of `source`, and puts what each sends in the spans `to`.
    fn all_to_all(
        &mut self,
        (source, format): (&Rows<M>, Format),
        (from, to): (impl Fn(usize) -> Spans, impl Fn(usize) -> Spans),
        mut put: impl FnMut(&Spans, &M),
    ) -> Result<()> {
        let (others, first) = (self.others(), self.team.ranks.start);
        let targets: Vec<_> = others.iter().map(|&other| to(other)).collect();
        self.link.swap(
            (&source.memory, format.element),
            others.iter().map(|&other| (first + other, from(other))),
            others.iter().zip(&targets).map(|(other, spans)| (first + other, spans.bytes())),
            self.spares,
            |number, arrived, _| {
                put(&targets[number], arrived);
                Ok(())
            },
        )
    }

    /// From the array that this member holds, to the one that it works on.
    pub(crate) fn spread(&mut self, trade: &Trade, held: &Rows<M>) -> Result<Rows<M>> {
        let member = self.team.member;
        let stack = Stack { heads: trade.shares[member].len(), ..trade.stack };
        let mut pooled = self.spares.depot.allocate(stack.bytes(trade.length()))?;
        let (from, to) = (trade.held(member, held.offset), trade.pooled(member, 0));
        pooled.copy(&to(member), &held.memory, &from(member));
        self.all_to_all((held, stack.format), (from, to), |to, arrived| {
            pooled.copy(to, arrived, &Spans::first(to.bytes()));
        })?;
        Ok(pooled.into())
    }

    /// Undoes [`spread`](Self::spread), into `held`. With `add`, f32 values are added to what it
    /// holds, in a fixed order, as they must be where shares overlap.
    pub(crate) fn collect(
        &mut self,
        trade: &Trade,
        pooled: &Rows<M>,
        (held, add): (&mut M, bool),
    ) -> Result<()> {
        let member = self.team.member;
        let (from, to) = (trade.pooled(member, pooled.offset), trade.held(member, 0));
        held.copy(&to(member), &pooled.memory, &from(member));
        self.all_to_all((pooled, trade.stack.format), (from, to), |to, arrived| match add {
            true => held.add(to.iter().cloned(), arrived),
            false => held.copy(to, arrived, &Spans::first(to.bytes())),
        })
    }

    /// One flag from each member.
    pub(crate) fn poll(&self, own: bool) -> Result<Vec<bool>> {
        let (Link { group, counters }, first) = (self.link, self.team.ranks.start);
        let message = Message::from_vec(vec![u8::from(own)]);
        let batch = self.others().into_iter().fold(Batch::new(), |batch, other| {
            batch.recv(first + other, 0).send(first + other, message.clone())
        });
        let request = group.post(batch.about("the shape of a bias or a mask"));
        let flag = |message: Message| Ok::<_, CommError>(message.into_vec::<u8>()? == [1]);
        let messages = counters.waiting(|| request.wait())?.into_iter();
        let mut flags = messages.map(flag).collect::<Result<Vec<_>, _>>()?;
        flags.insert(self.team.member, own);
        Ok(flags)
    }

    /// Sends some rows of `all` to one rank, while it receives some from another. What is sent is
    /// packed first, so that `all` stays this rank's alone to change.
    fn pass(
        &mut self,
        (all, stack): (&mut M, Stack),
        [(to, sent), (from, received)]: [&(usize, IntervalSet<Local>); 2],
        put: impl Fn(&mut M, &Spans, &M),
    ) -> Result<()> {
        let length = self.length();
        let (sent, received) = (stack.rows(length, sent), stack.rows(length, received));
        let (packed, mut parcel) = (Spans::first(sent.bytes()), self.spares.take(sent.bytes())?);
        parcel.copy(&packed, all, &sent);
        let parcel = Arc::new(parcel);
        self.link.swap(
            (&parcel, stack.format.element),
            [(*to, packed)],
            [(*from, received.bytes())],
            self.spares,
            |_, arrived, _| {
                put(all, &received, arrived);
                Ok(())
            },
        )?;
        self.spares.reclaim(parcel);
        Ok(())
    }

    fn length(&self) -> usize {
        self.team.queries.iter().map(IntervalSet::len).sum()
    }

    /// Gives every member the queries of all.
    pub(crate) fn broadcast(
        &mut self,
        rounds: &[Round],
        stack: Stack,
        own: &Rows<M>,
    ) -> Result<Rows<M>> {
        let (length, place) = (self.length(), &self.team.queries[self.team.member]);
        let mut all = self.spares.depot.allocate(stack.bytes(length))?;
        let whole = own.offset..own.offset + stack.bytes(place.len());
        all.copy(&stack.rows(length, place), &own.memory, &[whole]);
        for Round { onward, inward } in rounds {
            self.pass((&mut all, stack), [onward, inward], |all, to, arrived| {
                all.copy(to, arrived, &Spans::first(to.bytes()));
            })?;
        }
        Ok(all.into())
    }

    /// Merges each member's partial results for `all` queries, and returns those of this one's own.
    pub(crate) fn reduce(&mut self, rounds: &[Round], stack: Stack, mut all: M) -> Result<M> {
        for Round { onward, inward } in rounds.iter().rev() {
            self.pass((&mut all, stack), [inward, onward], |all, to, arrived| {
                all.merge(to, arrived, stack.format.columns);
            })?;
        }
        let place = stack.rows(self.length(), &self.team.queries[self.team.member]);
        let mut own = self.spares.depot.allocate(place.bytes())?;
        own.copy(&Spans::first(place.bytes()), &all, &place);
        Ok(own)
    }
}
