//! The exchanges of pass-q: an all-gather of the queries, and a reduce-scatter of their running states.

use std::ops::Range;

use comm_core::segments;

use super::{
    all_to_all::spans,
    link::{Incoming, Link, Outgoing},
};
use crate::{
    device::{Combine, Device, Geometry, Strided, View},
    error::Result,
    plan::{PeerRows, Round, UlyssesGroup},
    spec::{IntervalSet, Local},
};

pub(crate) struct QueryExchange<'a, 'l, D: Device> {
    pub(crate) link: &'a mut Link<'l, D>,
    pub(crate) members: &'a UlyssesGroup,
    pub(crate) rounds: &'a [Round],
}

/// The bytes of some `rows` of every head.
fn all_heads(array: Geometry, rows: &IntervalSet<Local>) -> Vec<Range<usize>> {
    spans(array, 0..array.shape[1], rows)
}

impl<D: Device> QueryExchange<'_, '_, D> {
    /// Sends some rows of `all` to one rank, while it combines some from another into it.
    fn pass(
        &mut self,
        all: &mut Strided<D::Buffer>,
        sent: &PeerRows,
        received: &PeerRows,
        how: Combine,
    ) -> Result<()> {
        let target = all_heads(all.geometry, &received.rows);
        let send = Outgoing { peer: sent.peer, spans: all_heads(all.geometry, &sent.rows) };
        let receive = Incoming { peer: received.peer, bytes: target.iter().map(Range::len).sum() };
        match self.link.exchange(all.view(), [send], &[receive])?.pop().flatten() {
            Some(buffer) => {
                self.link.unpack(how, buffer, all.view_mut().memory, target.into_iter())
            }
            None => Ok(()),
        }
    }

    fn own_rows(&self) -> &IntervalSet<Local> {
        &self.members.queries[self.members.member]
    }

    /// The queries of all ranks, from this one's `own`.
    pub(crate) fn all_gather(&mut self, own: View<D::Memory>) -> Result<Strided<D::Buffer>> {
        let (device, mut shape) = (self.link.device, own.shape());
        shape[2] = self.members.queries.iter().map(IntervalSet::len).sum();
        let mut all = device.array(own.dtype(), shape)?;
        let kept =
            &mut segments(own.geometry.all_spans(), all_heads(all.geometry, self.own_rows()));
        device.combine(Combine::Replace, all.view_mut().memory, own.memory, kept)?;
        for Round { onward, inward } in self.rounds {
            self.pass(&mut all, onward, inward, Combine::Replace)?;
        }
        Ok(all)
    }

    /// Merges every rank's running states for `all` queries, and returns those of this one's own.
    pub(crate) fn reduce_scatter(
        &mut self,
        mut all: Strided<D::Buffer>,
    ) -> Result<Strided<D::Buffer>> {
        let (device, mut shape) = (self.link.device, all.shape());
        for Round { onward, inward } in self.rounds.iter().rev() {
            self.pass(&mut all, inward, onward, Combine::Merge { columns: shape[3] })?;
        }
        shape[2] = self.own_rows().len();
        let mut own = device.array(all.dtype(), shape)?;
        let kept =
            &mut segments(all_heads(all.geometry, self.own_rows()), own.geometry.all_spans());
        device.combine(Combine::Replace, own.view_mut().memory, all.view().memory, kept)?;
        Ok(own)
    }
}
