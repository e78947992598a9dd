//! One rank's ring schedule: at each step, the rows to receive, to send and to compute on.
//!
//! At step s, rank r works on the keys of rank r - s, cut down to the rows that its queries see.
//! Rank r - s is the *owner* of that K/V block, and rank r its *borrower*.
//!
//! In a ring, the previous rank *relays* the block if it held all of those rows one step earlier.
//! Otherwise the owner *supplies* it. So a dense mask gives the classic ring between neighbours,
//! and a window sends only the rows that it needs. The gradients follow the rows, growing at each
//! rank, and go to the owner from the last rank that holds them.
//!
//! An all-gather has the same steps, but all in one stage, so every block comes from its owner.
//!
//! Under the hybrid strategy, read "Ulysses group" for "rank": the ranks that have the same place
//! in their groups form a ring.

use super::{
    method::Method,
    partition::{Partition, Shard},
    visible::{Selection, VisibleKeys},
};
use crate::spec::Mask;

/// Rows that go to or come from a peer.
#[derive(Clone, Debug)]
pub(crate) struct Transfer {
    pub(crate) peer: usize,
    pub(crate) rows: Selection,
}

impl Transfer {
    fn unless_empty(peer: usize, rows: Selection) -> Option<Self> {
        (!rows.is_empty()).then_some(Self { peer, rows })
    }

    /// Removes from `transfer` the rows that travel `onward` round the ring.
    fn keep_all_but(transfer: &mut Option<Self>, onward: &Selection) {
        *transfer =
            transfer.take().and_then(|all| Self::unless_empty(all.peer, all.rows.without(onward)));
    }
}

/// One ring step: the K/V block that this rank works on, and what it sends for the same step of
/// other ranks.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    /// The shard of keys that this step's rows belong to.
    pub(crate) shard: Shard,
    /// The rows to work on, and the rank that sends them. At step 0 they are this rank's whole
    /// shard.
    pub(crate) block: Transfer,
    /// Whether the block is relayed by another borrower, which then also sends the gradients that
    /// it has so far.
    pub(crate) relayed: bool,
    /// Rows of the previous step's block that the next rank needs for this step.
    pub(crate) relay: Option<Transfer>,
    /// Rows of this rank's own shard that their borrower needs for this step, and cannot get from
    /// the rank before it.
    pub(crate) supply: Option<Transfer>,
    /// Rows of this step's block that travel no further, so their gradients go to their owner.
    pub(crate) grads_to_owner: Option<Transfer>,
    /// Rows of this rank's own shard whose gradients come home after this step.
    pub(crate) grads_from_borrower: Option<Transfer>,
}

/// A ring schedule: the steps, grouped into stages. The K/V blocks of a stage arrive together,
/// during the stage before.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub(crate) steps: Vec<Step>,
    /// The rows of this rank's own shard that it sends to any other. They are packed once.
    pub(crate) exported: Selection,
    steps_per_stage: usize,
}

impl Schedule {
    /// The schedule of a rank that works on its own `keys` and on no others.
    pub(super) fn at_home(mask: &Mask, keys: Shard, rank: usize) -> Self {
        let block = Transfer { peer: rank, rows: Selection::whole(&keys, mask.batch().variants()) };
        let (relay, supply, grads_to_owner, grads_from_borrower) = (None, None, None, None);
        let own = Step {
            shard: keys,
            block,
            relayed: false,
            relay,
            supply,
            grads_to_owner,
            grads_from_borrower,
        };
        let exported = Selection::none(mask.batch().variants());
        Self { steps: vec![own], exported, steps_per_stage: 1 }
    }

    pub(super) fn new(
        mask: &Mask,
        queries: &Partition,
        keys: &Partition,
        method: Method,
        rank: usize,
    ) -> Self {
        let size = method.ulysses;
        let (groups, group) = (keys.ranks / size, rank / size);
        let home = keys.group_shard(group, size);
        let Self { mut steps, exported, .. } = Self::at_home(mask, home.clone(), rank);
        let steps_per_stage = method.steps_per_stage(groups);
        if groups == 1 {
            return Self { steps, exported, steps_per_stage };
        }

        let peer = |group: usize| group * size + rank % size;
        let visible = |group: usize| VisibleKeys::new(mask, &queries.group_shard(group, size));
        let (next, previous) = ((group + 1) % groups, (group + groups - 1) % groups);
        let ([behind, own, ahead], relays) =
            ([previous, group, next].map(visible), steps_per_stage == 1);
        // The rows of this rank's shard that their borrower held one step earlier, and so could
        // relay.
        let mut lent = steps[0].block.rows.clone();
        for step in 1..groups {
            let owner = (group + groups - step) % groups;
            let shard = keys.group_shard(owner, size);
            let rows = own.within(&shard);
            let relayed = relays && step > 1 && behind.within(&shard).contains(&rows);

            let before = &mut steps[step - 1];
            let relay = Transfer::unless_empty(peer(next), ahead.within(&before.shard))
                .filter(|relay| relays && before.block.rows.contains(&relay.rows));
            if let Some(relay) = &relay {
                Transfer::keep_all_but(&mut before.grads_to_owner, &relay.rows);
            }

            let borrower = (group + step) % groups;
            let wanted = visible(borrower).within(&home);
            let grads_from_borrower = Transfer::unless_empty(peer(borrower), wanted.clone());
            let supply = grads_from_borrower.clone().filter(|_| !relays || !lent.contains(&wanted));
            if supply.is_none() {
                Transfer::keep_all_but(&mut before.grads_from_borrower, &wanted);
            }
            lent = wanted;

            let grads_to_owner = Transfer::unless_empty(peer(owner), rows.clone());
            let block = Transfer { peer: peer(if relayed { previous } else { owner }), rows };
            steps.push(Step {
                shard,
                block,
                relayed,
                relay,
                supply,
                grads_to_owner,
                grads_from_borrower,
            });
        }
        let supplied = steps.iter().filter_map(|step| step.supply.as_ref());
        let sent: Vec<_> = steps[1].relay.iter().chain(supplied).map(|sent| &sent.rows).collect();
        let exported = Selection::union(&sent, mask.batch().variants());
        Self { steps, exported, steps_per_stage }
    }

    /// The step on the rank's own keys, which is stage 0.
    pub(crate) fn home(&self) -> &Step {
        &self.steps[0]
    }

    pub(crate) fn stages(&self) -> usize {
        1 + (self.steps.len() - 1).div_ceil(self.steps_per_stage)
    }

    /// Whether this rank sends any of its [own rows](Self::exported) for `stage` or a later one.
    /// `stage` must be at least 2, because the rows for stage 1 go as a relay of step 0, which this
    /// does not count.
    pub(crate) fn exports_from(&self, stage: usize) -> bool {
        let mut later = (stage..self.stages()).flat_map(|stage| self.borrowed(stage));
        later.any(|step| step.supply.is_some())
    }

    /// The steps of a stage that work on other ranks' keys. There are none in stage 0, or after the
    /// last stage.
    pub(crate) fn borrowed(&self, stage: usize) -> &[Step] {
        let steps = || self.steps[1..].chunks(self.steps_per_stage).nth(stage.checked_sub(1)?);
        steps().unwrap_or_default()
    }
}
