//! The keys that some queries see, and which rows of a shard those are.

use super::partition::Shard;
use crate::spec::{Global, Interval, IntervalSet, Local, Mask, Union};

/// The keys that a shard of queries sees, for each variant of the mask.
pub(crate) struct VisibleKeys {
    pub(crate) seen: Vec<IntervalSet<Global>>,
    /// The visible pairs, summed over the variants.
    pub(crate) pairs: u64,
}

impl VisibleKeys {
    pub(crate) fn new(mask: &Mask, queries: &Shard) -> Self {
        let mut pairs = 0;
        let seen = (0..mask.batch().variants()).map(|variant| {
            let (mut reader, mut union) = (mask.reader(variant), Union::default());
            for query in queries.positions() {
                let seen = reader.seen(query);
                pairs += seen.len() as u64;
                union.add(seen);
            }
            union.into_runs(0).into_iter().collect()
        });
        Self { seen: seen.collect(), pairs }
    }

    /// The keys that are visible under at least one variant.
    pub(crate) fn any(&self) -> IntervalSet<Global> {
        self.seen.iter().flat_map(IntervalSet::iter).collect()
    }

    /// The rows of the shard `keys` that are visible.
    pub(super) fn within(&self, keys: &Shard) -> Selection {
        Selection(self.seen.iter().map(|seen| keys.rows_of(seen)).collect())
    }
}

/// Rows of one shard of keys, for each variant of the mask.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Selection(Vec<IntervalSet<Local>>);

impl Selection {
    pub(super) fn whole(keys: &Shard, variants: usize) -> Self {
        Self(vec![[Interval::new(0, keys.len())].into_iter().collect(); variants])
    }

    pub(super) fn none(variants: usize) -> Self {
        Self(vec![IntervalSet::default(); variants])
    }

    pub(super) fn union(all: &[&Self], variants: usize) -> Self {
        let rows = |variant| all.iter().flat_map(|one| one.of(variant).iter()).collect();
        Self((0..variants).map(rows).collect())
    }

    pub(crate) fn of(&self, variant: usize) -> &IntervalSet<Local> {
        &self.0[variant]
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|rows| rows.len() == 0)
    }

    pub(super) fn without(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(own, other)| own.without(other)).collect())
    }

    pub(super) fn contains(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(own, other)| own.contains(other))
    }
}
