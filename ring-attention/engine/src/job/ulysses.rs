//! How a Ulysses group divides each array of a call.

use std::ops::Range;

use super::{
    call::{Call, DenseRows},
    inputs::Inputs,
};
use crate::{
    device::{Device, Strided, View},
    error::{Result, zeroed},
    exec::{AllToAll, HeadSplit},
    plan::{HeadShare, MemberRows, UlyssesGroup},
    spec::Interval,
};

pub(super) struct HeadSplits<'a> {
    members: &'a UlyssesGroup,
    /// For each member.
    shares: Vec<HeadShare>,
}

impl<'a> HeadSplits<'a> {
    pub(super) fn new(call: &Call, members: &'a UlyssesGroup) -> Self {
        let method = call.plan.method;
        let share = |member| method.share(&call.dims, member % method.ulysses);
        Self { members, shares: (0..members.ranks.len()).map(share).collect() }
    }

    fn split<'r>(
        &self,
        rows: &'r MemberRows,
        heads: impl Fn(&HeadShare) -> Range<usize>,
    ) -> HeadSplit<'r> {
        HeadSplit { rows, heads: self.shares.iter().map(heads).collect() }
    }

    /// For q, the output, the log-sum-exp, and their gradients.
    pub(super) fn of_queries(&self) -> HeadSplit<'a> {
        self.split(&self.members.queries, |share| share.heads.clone())
    }

    /// For k, v and their gradients.
    pub(super) fn of_keys(&self) -> HeadSplit<'a> {
        self.split(&self.members.keys, |share| share.kv_heads.clone())
    }

    /// For a bias, its gradient or a dense mask, which has so many `heads`: those of q, or 1.
    pub(super) fn of_dense<'r>(&self, rows: &'r DenseRows, heads: usize) -> HeadSplit<'r> {
        self.split(&rows.of_members, |share| match heads {
            1 => 0..share.heads.len().min(1),
            _ => share.heads.clone(),
        })
    }

    /// Gives this member all the group's tokens, for its heads.
    pub(super) fn scatter_inputs<D: Device>(
        &self,
        exchange: &mut AllToAll<D>,
        given: Inputs<View<D::Memory>>,
        call: &mut Call,
    ) -> Result<Inputs<Strided<D::Buffer>>> {
        Ok(Inputs {
            bias: self.scatter_dense(exchange, given.bias, &mut call.bias_rows)?,
            visible: self.scatter_dense(exchange, given.visible, &mut call.visible_rows)?,
            q: exchange.scatter_heads(&self.of_queries(), given.q)?,
            k: exchange.scatter_heads(&self.of_keys(), given.k)?,
            v: exchange.scatter_heads(&self.of_keys(), given.v)?,
        })
    }

    /// Has the rows of a bias or a dense mask, if there is one, follow their queries. `rows` is told
    /// where they have gone.
    pub(super) fn scatter_dense<D: Device>(
        &self,
        exchange: &mut AllToAll<D>,
        dense: Option<View<D::Memory>>,
        rows: &mut Option<DenseRows>,
    ) -> Result<Option<Strided<D::Buffer>>> {
        let Some(dense) = dense else { return Ok(None) };
        let mut of_queries = zeroed(&[self.of_queries().tokens()])?;
        let (mut of_members, mut first) = (MemberRows::new(), 0);
        let singles = exchange.all_gather_flags(dense.shape()[2] == 1)?;
        for (queries, single) in self.members.queries.iter().zip(singles) {
            let count = if single { 1 } else { queries.len() };
            for (row, query) in queries.iter().flat_map(|run| run.start()..run.end()).enumerate() {
                of_queries[query] = (first + row.min(count - 1)) as u32;
            }
            of_members.push([Interval::new(first, first + count)].into_iter().collect());
            first += count;
        }
        let rows = rows.insert(DenseRows { of_members, of_queries });
        exchange.scatter_heads(&self.of_dense(rows, dense.shape()[1]), dense).map(Some)
    }
}
