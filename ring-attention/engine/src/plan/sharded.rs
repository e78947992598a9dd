//! How one sequence is partitioned among the ranks, and the plans that are made for it.
//!
//! The layout is fixed first, because the user shards tensors by it. A plan is made only at the
//! first call of each shape, because the best strategy depends on that shape. It is then kept for
//! later calls.

use std::sync::{Arc, Mutex, PoisonError};

use super::{
    cost::{CallShape, Cluster, Model, Rates, choose_layout},
    partition::{Lengths, Partition, Partitions, Shard},
    places::Places,
    rank_plan::Plan,
    visible::VisibleKeys,
};
use crate::{
    error::{Result, require},
    spec::{BatchSize, Layout, Mask, Sequence},
};

/// The most plans that are kept.
const MAX_PLANS: usize = 8;

pub(crate) struct ShardedSequence {
    pub(crate) sequence: Sequence,
    pub(crate) layout: Layout,
    pub(crate) batch: BatchSize,
    /// How the tensors that are passed to a call are partitioned.
    pub(crate) partitions: Partitions,
    /// This rank's shard of the queries, and of the keys.
    pub(crate) queries: Shard,
    pub(crate) keys: Shard,
    /// A text that ranks compare before a call. It is the same on all of them if their masks and
    /// shards fit together.
    pub(crate) signature: String,
    cached: Option<CachedKeys>,
    rank: usize,
    cluster: Cluster,
    plans: Mutex<Vec<KeptPlan>>,
}

/// A plan, and the calls that it was chosen for.
struct KeptPlan {
    call: CallShape,
    rates: Rates,
    plan: Arc<Plan>,
}

/// The keys that a cache's step attends to, in place of those that are passed to its calls.
pub(crate) struct CachedKeys {
    pub(crate) partition: Partition,
    pub(crate) places: Arc<Places>,
}

impl ShardedSequence {
    pub(crate) fn new(sequence: Sequence, cluster: &Cluster, rank: usize) -> Result<Self> {
        let _span = tracing::debug_span!("shard", rank).entered();
        let (layout, partitions) = choose_layout(&sequence, cluster)?;
        Self::partitioned(sequence, layout, partitions, cluster, rank)?.planned()
    }

    /// The same shards, under the mask of another sequence.
    pub(crate) fn with_mask(&self, sequence: Sequence) -> Result<Self> {
        let (given, own) =
            ([sequence.queries, sequence.keys], [self.lengths().queries, self.lengths().keys]);
        require!(
            given == own,
            "the new mask has {given:?} queries and keys, but the shards have {own:?}"
        );
        let partitions = self.partitions.clone();
        Self::partitioned(sequence, self.layout, partitions, &self.cluster, self.rank)?.planned()
    }

    /// Makes the plan for the workload now, if there is one, so that the first call need not wait
    /// for it.
    fn planned(self) -> Result<Self> {
        if self.sequence.workload.is_some() {
            let call = CallShape::expected(self.sequence.workload, &Mask::new(&self.sequence)?)?;
            self.plan(call, self.cluster.rates)?;
        }
        Ok(self)
    }

    pub(crate) fn partitioned(
        sequence: Sequence,
        layout: Layout,
        partitions: Partitions,
        cluster: &Cluster,
        rank: usize,
    ) -> Result<Self> {
        let mask = Mask::new(&sequence)?;
        Ok(Self {
            batch: mask.batch(),
            signature: format!("{mask}, {layout}{}", partitions.queries.cuts()),
            queries: partitions.queries.shard(rank),
            keys: partitions.keys.shard(rank),
            sequence,
            layout,
            partitions,
            cached: None,
            rank,
            cluster: cluster.clone(),
            plans: Mutex::default(),
        })
    }

    /// Makes it a cache's step. The sequence's keys are then those that are `cached`.
    pub(crate) fn over(self, cached: CachedKeys, signature: String) -> Self {
        Self { cached: Some(cached), signature, ..self }
    }

    /// In a cache's step, where the tokens are in their own sequences.
    pub(crate) fn places(&self) -> Option<&Places> {
        self.cached.as_ref().map(|cached| &*cached.places)
    }

    /// The tokens that all ranks together pass to a call.
    pub(crate) fn lengths(&self) -> Lengths {
        self.partitions.lengths()
    }

    /// The visible query-key pairs of this rank's queries, for one head, summed over a batch.
    pub(crate) fn pairs(&self, batch: usize) -> u64 {
        let all = Mask::new(&self.sequence)
            .map_or(0, |mask| VisibleKeys::new(&mask, &self.queries).pairs);
        all.saturating_mul((batch / self.batch.variants().max(1)) as u64)
    }

    /// The plan for calls of this shape. It is chosen by the rates of the `device`, unless the user
    /// has given others.
    pub(crate) fn plan(&self, call: CallShape, device: Rates) -> Result<Arc<Plan>> {
        let cluster @ &Cluster { rates, .. } = &self.cluster.on(device);
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kept) = plans.iter().find(|kept| (kept.call, kept.rates) == (call, rates)) {
            return Ok(kept.plan.clone());
        }
        let _span = tracing::debug_span!("plan", rank = self.rank).entered();
        let (mask, Partitions { queries, keys: given }) =
            (&Mask::new(&self.sequence)?, &self.partitions);
        let keys = self.cached.as_ref().map_or(given, |cached| &cached.partition);
        let (strategy, cached) = (self.sequence.strategy, self.cached.is_some());
        let model = Model { mask, cluster, call, strategy, cached };
        let method =
            model.choose(&[Partitions { queries: queries.clone(), keys: keys.clone() }])?.method;
        tracing::debug!(rank = self.rank, sequence = self.signature, %method, "planned");

        let plan = match plans.iter().find(|kept| kept.plan.method == method) {
            Some(alike) => alike.plan.clone(),
            None => {
                let plan = Plan::new(mask, queries, keys, method, self.rank)?;
                Arc::new(match &self.cached {
                    Some(cached) => plan.with_places(cached.places.clone()),
                    None => plan,
                })
            }
        };
        if plans.len() == MAX_PLANS {
            plans.remove(0);
        }
        plans.push(KeptPlan { call, rates, plan: plan.clone() });
        Ok(plan)
    }
}
