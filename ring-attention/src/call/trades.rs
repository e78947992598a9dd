//! How a team divides each array of a call.

use std::ops::Range;

use comm_core::ElementType;

use super::Call;
use crate::{
    Dimensions, Result,
    error::zeroed,
    executor::{Format, Pool, Stack, Trade},
    interval::Interval,
    kernel::{Dense, Precision, Rows, Storage},
    plan::{Places, Team},
    processor::Processor,
    strategy::Share,
};

pub(super) struct Trades<'a> {
    team: &'a Team,
    dims: Dimensions,
    precision: Precision,
    /// For each member.
    shares: Vec<Share>,
}

/// A bias or a dense mask as the members gave it: this one's shape, and where the rows of each went.
pub(super) struct DenseLayout {
    shape: [usize; 4],
    places: Places,
}

impl<'a> Trades<'a> {
    pub(super) fn new(call: &Call<impl Processor>, team: &'a Team) -> Self {
        let (method, dims) = (call.plan.method, call.dims);
        let share = |member| method.share(&dims, member % method.team);
        Self {
            team,
            dims,
            precision: call.precision,
            shares: (0..team.ranks.len()).map(share).collect(),
        }
    }

    fn trade<'p>(
        &self,
        [entries, heads, columns]: [usize; 3],
        element: ElementType,
        places: &'p Places,
        share: impl Fn(&Share) -> Range<usize>,
    ) -> Trade<'p> {
        let stack = Stack { entries, heads, format: Format { element, columns } };
        Trade { stack, places, shares: self.shares.iter().map(share).collect() }
    }

    fn of_queries(&self, precision: Precision, columns: usize) -> Trade<'a> {
        let shape = [self.dims.batch, self.dims.heads, columns];
        self.trade(shape, precision.element(), &self.team.queries, |share| share.heads.clone())
    }

    /// For q, k and v, or for their gradients.
    pub(super) fn inputs(&self, of_keys: Precision) -> [Trade<'a>; 3] {
        let Dimensions { batch, kv_heads, head_dim, value_dim, .. } = self.dims;
        let [k, v] = [head_dim, value_dim].map(|columns| {
            let share = |share: &Share| share.kv_heads.clone();
            self.trade([batch, kv_heads, columns], of_keys.element(), &self.team.keys, share)
        });
        [self.of_queries(self.precision, head_dim), k, v]
    }

    /// For the output and the log-sum-exp, or for their gradients.
    pub(super) fn outputs(&self) -> [Trade<'a>; 2] {
        [self.of_queries(self.precision, self.dims.value_dim), self.of_queries(Precision::F32, 1)]
    }

    pub(super) fn dense<'p>(&self, layout: &'p DenseLayout, element: ElementType) -> Trade<'p> {
        let [entries, heads, _, keys] = layout.shape;
        self.trade([entries, heads, keys], element, &layout.places, |share| match heads {
            1 => 0..share.heads.len().min(1),
            _ => share.heads.clone(),
        })
    }

    /// Replaces `dense` by the rows of all members. One that has a single row for all its queries
    /// sends only that, so no array is ever expanded.
    pub(super) fn pool_dense<M: Storage>(
        &self,
        pool: &mut Pool<M>,
        dense: &mut Dense<M>,
    ) -> Result<DenseLayout> {
        let mut lines = zeroed(&[self.team.queries.iter().map(|place| place.len()).sum()])?;
        let (mut places, mut first) = (Places::new(), 0);
        for (place, single) in self.team.queries.iter().zip(pool.poll(dense.shape[2] == 1)?) {
            let rows = if single { 1 } else { place.len() };
            for (row, query) in place.iter().flat_map(|run| run.start()..run.end()).enumerate() {
                lines[query] = (first + row.min(rows - 1)) as u32;
            }
            places.push([Interval::new(first, first + rows)].into_iter().collect());
            first += rows;
        }
        let layout = DenseLayout { shape: dense.shape, places };
        let trade = self.dense(&layout, dense.element);
        let shape = [dense.shape[0], trade.shares[self.team.member].len(), first, dense.shape[3]];
        let rows = pool.spread(&trade, &dense.rows)?;
        *dense = Dense { rows, element: dense.element, shape, lines: Some(lines) };
        Ok(layout)
    }

    /// This member's own rows, of all heads, from what the team computed.
    pub(super) fn take_back<P: Processor>(
        &self,
        (processor, pool): (&P, &mut Pool<P::Storage>),
        trade: &Trade,
        (pooled, precision): (&Rows<P::Storage>, Precision),
        add: bool,
    ) -> Result<P::Storage> {
        let (Stack { entries, heads, format }, own) =
            (trade.stack, &trade.places[self.team.member]);
        let mut held = processor.zeros(&[entries, heads, own.len(), format.columns], precision)?;
        pool.collect(trade, pooled, (&mut held, add))?;
        Ok(held)
    }
}
