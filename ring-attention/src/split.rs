//! How one sequence is split among the ranks, and the plans that are made for it.
//!
//! The layout is fixed first, because the user shards by it. A plan waits for a call, because the best
//! strategy depends on its shapes, and then serves every call like it.

use std::sync::{Arc, Mutex, PoisonError};

use crate::{
    Layout, Rates, Result, Sequence,
    cost::{Cluster, Demand, Model, arrange},
    error::require,
    layout::{Deal, Shard},
    mask::{BatchSize, Mask},
    plan::{Plan, Sight},
};

/// The most plans that are kept.
const PLANS: usize = 8;

pub(crate) struct Split {
    pub(crate) sequence: Sequence,
    pub(crate) layout: Layout,
    pub(crate) batch: BatchSize,
    /// Of the queries, and of the keys, that calls are given.
    pub(crate) deals: [Deal; 2],
    /// This rank's part of each.
    pub(crate) shards: [Shard; 2],
    /// The same on all ranks whose splits fit together.
    pub(crate) summary: String,
    /// Where the keys that are seen lie, if that is in a cache.
    pages: Option<Pages>,
    rank: usize,
    cluster: Cluster,
    plans: Mutex<Vec<Kept>>,
}

/// A plan, and the calls that it was chosen for.
struct Kept {
    demand: Demand,
    rates: Rates,
    plan: Arc<Plan>,
}

/// The keys of a cache.
pub(crate) struct Pages {
    /// From the first that is kept to the last.
    pub(crate) all: Deal,
    /// Each page, filled or not.
    pub(crate) each: Vec<Deal>,
}

impl Split {
    pub(crate) fn new(sequence: Sequence, cluster: &Cluster, rank: usize) -> Result<Self> {
        let (layout, deals) = arrange(&sequence, cluster)?;
        Self::dealt(sequence, (layout, deals, None), cluster, rank)?.planned()
    }

    /// The same shards, under the mask of another sequence.
    pub(crate) fn with_mask(&self, sequence: Sequence) -> Result<Self> {
        let (given, own) = ([sequence.queries, sequence.keys], self.lengths());
        require!(
            given == own,
            "the new mask has {given:?} queries and keys, but the shards have {own:?}"
        );
        let dealt = (self.layout, self.deals.clone(), None);
        Self::dealt(sequence, dealt, &self.cluster, self.rank)?.planned()
    }

    /// With the plan for the workload, if there is one, so that its first call need not wait for that.
    fn planned(self) -> Result<Self> {
        if self.sequence.workload.is_some() {
            let demand = Demand::expected(self.sequence.workload, &Mask::new(&self.sequence)?)?;
            self.plan(demand, self.cluster.rates)?;
        }
        Ok(self)
    }

    pub(crate) fn dealt(
        sequence: Sequence,
        (layout, deals, pages): (Layout, [Deal; 2], Option<Pages>),
        cluster: &Cluster,
        rank: usize,
    ) -> Result<Self> {
        let mask = Mask::new(&sequence)?;
        let (batch, summary) = (mask.batch(), format!("{mask}, {layout}{}", deals[0].cuts()));
        let shards = deals.each_ref().map(|deal| deal.shard(rank));
        let (cluster, plans) = (cluster.clone(), Mutex::default());
        Ok(Self { sequence, layout, batch, deals, shards, summary, pages, rank, cluster, plans })
    }

    /// The queries, and the keys, that all ranks together pass to a call.
    pub(crate) fn lengths(&self) -> [usize; 2] {
        self.deals.each_ref().map(|deal| deal.tokens)
    }

    /// The visible pairs of this rank's queries, for one head, over a batch.
    pub(crate) fn pairs(&self, batch: usize) -> u64 {
        let all =
            Mask::new(&self.sequence).map_or(0, |mask| Sight::new(&mask, &self.shards[0]).pairs);
        all.saturating_mul((batch / self.batch.variants().max(1)) as u64)
    }

    /// For calls on a device with these rates, unless the user has given others.
    pub(crate) fn plan(&self, demand: Demand, device: Rates) -> Result<Arc<Plan>> {
        let cluster @ &Cluster { rates, .. } = &self.cluster.on(device);
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kept) = plans.iter().find(|kept| (kept.demand, kept.rates) == (demand, rates)) {
            return Ok(kept.plan.clone());
        }
        let (mask, [queries, given]) = (&Mask::new(&self.sequence)?, &self.deals);
        let (all, each) = match &self.pages {
            Some(Pages { all, each }) => (all, &each[..]),
            None => (given, &self.deals[1..]),
        };
        let (strategy, cached) = (self.sequence.strategy, self.pages.is_some());
        let model = Model { mask, cluster, demand, strategy, cached };
        let (_, method) = model.choose(&[[queries.clone(), all.clone()]])?;
        tracing::debug!(rank = self.rank, split = self.summary, %method, "planned");

        let plan = match plans.iter().find(|kept| kept.plan.method == method) {
            Some(alike) => alike.plan.clone(),
            None => Arc::new(Plan::new(mask, (queries, each), method, self.rank)?),
        };
        if plans.len() == PLANS {
            plans.remove(0);
        }
        plans.push(Kept { demand, rates, plan: plan.clone() });
        Ok(plan)
    }
}
