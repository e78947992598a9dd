//! The all-to-all of Ulysses. Before the ring, each member of a group trades its own tokens of every
//! head for all the group's tokens of some heads. Afterwards it trades the results back.

use std::ops::Range;

use comm_core::{Batch, CommError, Communicator, Message, segments};

use super::link::{Incoming, Link, Outgoing};
use crate::{
    device::{Combine, Device, Geometry, Strided, View, ViewMut},
    error::Result,
    plan::{MemberRows, UlyssesGroup},
    spec::{Interval, IntervalSet, Local},
};

/// How a group divides one array.
pub(crate) struct HeadSplit<'a> {
    /// For each member, where its tokens lie among the group's.
    pub(crate) rows: &'a MemberRows,
    /// For each member, the heads that it computes. Several may have the same.
    pub(crate) heads: Vec<Range<usize>>,
}

impl HeadSplit<'_> {
    /// The tokens of all members.
    pub(crate) fn tokens(&self) -> usize {
        self.rows.iter().map(IntervalSet::len).sum()
    }

    /// In an array of one member's tokens, the bytes of the heads that `member` computes.
    fn heads_of(&self, member: usize, by_token: Geometry) -> Vec<Range<usize>> {
        let all: IntervalSet<Local> = [Interval::new(0, by_token.shape[2])].into_iter().collect();
        spans(by_token, self.heads[member].clone(), &all)
    }

    /// In an array of one member's heads, the bytes of the tokens that `member` holds.
    fn tokens_of(&self, member: usize, by_head: Geometry) -> Vec<Range<usize>> {
        spans(by_head, 0..by_head.shape[1], &self.rows[member])
    }
}

/// The bytes of some `rows` of some `heads`, in every batch entry, as the fewest spans.
pub(crate) fn spans(
    array: Geometry,
    heads: Range<usize>,
    rows: &IntervalSet<Local>,
) -> Vec<Range<usize>> {
    let ([batch, all_heads, ..], mut spans) = (array.shape, Vec::<Range<usize>>::new());
    for entry in 0..batch {
        for head in heads.clone().map(|head| entry * all_heads + head) {
            for run in rows.iter() {
                for span in array.spans(head, run.start()..run.end()) {
                    match spans.last_mut() {
                        Some(last) if last.end == span.start => last.end = span.end,
                        _ => spans.push(span),
                    }
                }
            }
        }
    }
    spans
}

/// A member's part in its group's exchanges.
pub(crate) struct AllToAll<'a, 'l, D: Device> {
    pub(crate) link: &'a mut Link<'l, D>,
    pub(crate) members: &'a UlyssesGroup,
}

impl<D: Device> AllToAll<'_, '_, D> {
    fn others(&self) -> Vec<usize> {
        (0..self.members.ranks.len()).filter(|&other| other != self.members.member).collect()
    }

    /// Gives each member the spans `from` of `source`, and combines what each sends into the spans `to`
    /// of `target`. This member's own part comes first and the rest in order, so sums have a fixed order.
    fn exchange(
        &mut self,
        source: View<D::Memory>,
        from: impl Fn(usize) -> Vec<Range<usize>>,
        target: &mut D::Memory,
        to: impl Fn(usize) -> Vec<Range<usize>>,
        how: Combine,
    ) -> Result<()> {
        let (others, first, own) = (self.others(), self.members.ranks.start, self.members.member);
        let targets: Vec<_> = others.iter().map(|&other| to(other)).collect();
        let sends =
            others.iter().map(|&other| Outgoing { peer: first + other, spans: from(other) });
        let receives = others.iter().zip(&targets).map(|(other, spans)| Incoming {
            peer: first + other,
            bytes: spans.iter().map(Range::len).sum(),
        });
        let arrived = self.link.exchange(source, sends, &receives.collect::<Vec<_>>())?;

        let (device, kept) = (self.link.device, &mut segments(from(own), to(own)));
        self.link.counters.packing(|| device.combine(how, target, source.memory, kept))?;
        for (buffer, spans) in arrived.into_iter().zip(targets) {
            buffer.map_or(Ok(()), |buffer| {
                self.link.unpack(how, buffer, target, spans.into_iter())
            })?;
        }
        Ok(())
    }

    /// From this member's tokens of all heads, to the group's tokens of this member's heads.
    pub(crate) fn scatter_heads(
        &mut self,
        split: &HeadSplit,
        by_token: View<D::Memory>,
    ) -> Result<Strided<D::Buffer>> {
        let [batch, _, _, columns] = by_token.shape();
        let shape = [batch, split.heads[self.members.member].len(), split.tokens(), columns];
        let mut by_head = self.link.device.array(by_token.dtype(), shape)?;
        let Strided { memory, geometry } = by_head.view_mut();
        let from = |member| split.heads_of(member, by_token.geometry);
        let to = |member| split.tokens_of(member, geometry);
        self.exchange(by_token, from, memory, to, Combine::Replace)?;
        Ok(by_head)
    }

    /// Undoes [`scatter_heads`](Self::scatter_heads). Where members share heads, their parts must be
    /// added, to a target of zeros.
    pub(crate) fn gather_heads(
        &mut self,
        split: &HeadSplit,
        by_head: View<D::Memory>,
        by_token: ViewMut<D::Memory>,
        how: Combine,
    ) -> Result<()> {
        let from = |member| split.tokens_of(member, by_head.geometry);
        let to = |member| split.heads_of(member, by_token.geometry);
        self.exchange(by_head, from, by_token.memory, to, how)
    }

    /// One flag from each member, in order.
    pub(crate) fn all_gather_flags(&self, own: bool) -> Result<Vec<bool>> {
        let (first, message) = (self.members.ranks.start, Message::from_vec(vec![u8::from(own)]));
        let batch = self.others().into_iter().fold(Batch::new(), |batch, other| {
            batch.recv(first + other, 0).send(first + other, message.clone())
        });
        let request = self.link.group.post(batch.about("the shape of a bias or a mask"));
        let flag = |message: Message| Ok::<_, CommError>(message.into_vec::<u8>()? == [1]);
        let messages = self.link.counters.waiting(|| request.wait())?.into_iter();
        let mut flags = messages.map(flag).collect::<Result<Vec<_>, _>>()?;
        flags.insert(self.members.member, own);
        Ok(flags)
    }
}
