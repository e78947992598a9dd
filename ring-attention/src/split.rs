//! How one sequence is split among the ranks, and the plans that are made for it.
//!
//! The layout is fixed first, because the user shards by it. A plan waits for a call, because the best
//! strategy depends on its shapes, and then serves every call like it.

use std::sync::{Arc, Mutex, PoisonError};

use crate::{
    Layout, Result, Sequence,
    cost::{Cluster, Demand, Model},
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
    plans: Mutex<Vec<(Demand, Arc<Plan>)>>,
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
        let mask = &Mask::new(&sequence)?;
        if sequence.workload.is_none() && sequence.layout != Layout::Auto {
            let (layout, deals) = (sequence.layout, sequence.layout.deal(mask, cluster.ranks()));
            return Self::dealt(sequence, (layout, deals, None), cluster, rank);
        }
        let demand = Demand::expected(sequence.workload, mask)?;
        let model = Model { mask, cluster, demand, strategy: sequence.strategy, cached: false };
        let (layout, deals, method) = model.arrange(sequence.layout)?;
        let plan = || (demand, Arc::new(Plan::new(mask, (&deals[0], &deals[1..]), method, rank)));
        let plans = Mutex::new(sequence.workload.iter().map(|_| plan()).collect());
        Ok(Self { plans, ..Self::dealt(sequence, (layout, deals, None), cluster, rank)? })
    }

    pub(crate) fn dealt(
        sequence: Sequence,
        (layout, deals, pages): (Layout, [Deal; 2], Option<Pages>),
        cluster: &Cluster,
        rank: usize,
    ) -> Result<Self> {
        let mask = Mask::new(&sequence)?;
        let (batch, summary) = (mask.batch(), format!("{mask}, {layout}"));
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

    pub(crate) fn plan(&self, demand: Demand) -> Result<Arc<Plan>> {
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, plan)) = plans.iter().find(|(served, _)| *served == demand) {
            return Ok(plan.clone());
        }
        let (mask, [queries, given]) = (&Mask::new(&self.sequence)?, &self.deals);
        let (all, each) = match &self.pages {
            Some(Pages { all, each }) => (all, &each[..]),
            None => (given, &self.deals[1..]),
        };
        let (strategy, cached) = (self.sequence.strategy, self.pages.is_some());
        let model = Model { mask, cluster: &self.cluster, demand, strategy, cached };
        let (_, method) = model.choose(&[[queries.clone(), all.clone()]])?;
        tracing::debug!(rank = self.rank, split = self.summary, %method, "planned");

        let alike =
            plans.iter().find(|(_, plan)| plan.method == method).map(|(_, plan)| plan.clone());
        let plan =
            alike.unwrap_or_else(|| Arc::new(Plan::new(mask, (queries, each), method, self.rank)));
        if plans.len() == PLANS {
            plans.remove(0);
        }
        plans.push((demand, plan.clone()));
        Ok(plan)
    }
}
