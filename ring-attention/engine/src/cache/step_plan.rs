//! What a step is for one group of layers.

use std::sync::Arc;

use super::{
    pool::RowCopy,
    slots::{Member, Packing, Slots},
    store::Store,
    tokens::Tokens,
};
use crate::{
    error::Result,
    plan::{CachedKeys, Cluster, Partition, Partitions, ShardedSequence},
    spec::{Interval, IntervalSet, Layout, Local, Strategy, fingerprint},
};

/// The most new tokens of a sequence that counts as decoding.
const MAX_DECODED: usize = 64;

pub(super) struct StepPlan {
    pub(super) sharded: Arc<ShardedSequence>,
    pub(super) apart: Option<Apart>,
    /// For each entry, its page table, and where its new rows go.
    pub(super) tables: Vec<Vec<u32>>,
    pub(super) writes: Vec<Vec<RowCopy>>,
}

/// A packed step in two parts over the same keys, each of which can have a strategy of its own.
pub(crate) struct Apart {
    /// All the tokens, but those that decode see nothing.
    pub(crate) prefills: Arc<ShardedSequence>,
    /// Only those, and which of this rank's tokens they are.
    pub(crate) decodes: Arc<ShardedSequence>,
    pub(crate) rows: IntervalSet<Local>,
}

impl Member {
    fn decodes(&self) -> bool {
        (1..=MAX_DECODED.min(self.start)).contains(&self.tokens.count)
    }
}

impl StepPlan {
    /// That of the `number`th group, but for its [addresses](Self::locate).
    pub(super) fn new(
        store: &Store,
        number: usize,
        slots: &Slots,
        cluster: &Cluster,
    ) -> Result<Self> {
        let shard = |slots: &Slots| sharded(store, number, slots, cluster).map(Arc::new);
        let (sharded, all) = (shard(slots)?, slots.members);
        let is_mixed = slots.packing == Packing::Packed
            && (cluster.ranks() > 1 && store.config().strategy == Strategy::Auto)
            && all.iter().any(Member::decodes)
            && all.iter().any(|member| member.tokens.count > MAX_DECODED);
        let apart = || -> Result<_> {
            let hidden = Vec::from_iter(
                all.iter().map(|it| Member { is_hidden: it.decodes(), ..it.clone() }),
            );
            let alone = all.iter().scan(0, |end, member| {
                let none = || Tokens::new(member.tokens.sequence, 0);
                let tokens = if member.decodes() { member.tokens.clone() } else { none() };
                let column = std::mem::replace(end, *end + tokens.count);
                Some(Member { tokens, column, ..*member })
            });
            let columns = |it: &Member| Interval::new(it.column, it.column + it.tokens.count);
            let rows =
                all.iter().filter(|it| it.decodes()).map(|it| sharded.queries.rows(columns(it)));
            Ok(Apart {
                prefills: shard(&Slots { members: &hidden, ..*slots })?,
                decodes: shard(&Slots { members: &Vec::from_iter(alone), ..*slots })?,
                rows: rows.collect(),
            })
        };
        let apart = is_mixed.then(apart).transpose()?;
        Ok(Self { sharded, apart, tables: Vec::new(), writes: Vec::new() })
    }

    /// Finds where its rows lie, once the pages have their final numbers.
    pub(super) fn locate(&mut self, store: &Store, number: usize, slots: &Slots) -> Result<()> {
        self.writes = slots.writes(number, &store.ledger.groups[number], &self.sharded.queries);
        self.tables = slots.tables(number)?;
        Ok(())
    }
}

fn sharded(
    store: &Store,
    number: usize,
    slots: &Slots,
    cluster: &Cluster,
) -> Result<ShardedSequence> {
    let (config, group, ranks) = (store.config(), &store.ledger.groups[number], cluster.ranks());
    let sequence = slots.sequence(number, group)?.strategy(config.strategy);
    let places = Arc::new(slots.places(number, group)?);
    let lineages = Vec::from_iter(slots.histories.iter().map(|history| history.lineage));
    let counts = Vec::from_iter(slots.members.iter().map(|member| member.tokens.count));
    let signature = format!(
        "{} new tokens of {} sequences with up to {} keys{} {}",
        sequence.queries,
        counts.len(),
        places.longest,
        config.quantization.map(|format| format!(" in {format}")).unwrap_or_default(),
        fingerprint(&(lineages, &counts, slots.packing, group.window, config.rollback)),
    );
    let cached = CachedKeys { partition: Partition::striped(sequence.keys, ranks, 0), places };
    let queries = slots.partition(ranks);
    let partitions = Partitions { keys: queries.clone(), queries };
    let sharded =
        ShardedSequence::partitioned(sequence, Layout::Striped, partitions, cluster, group.rank)?;
    Ok(sharded.over(cached, signature))
}
